// Monitors the page's WebSocket. If it closes or goes idle, the page is marked as offline, so that stale data never
// looks healthy. The relay sends a message at least every 3 s.
const IDLE_TIMEOUT_MS = 10000;
const CLOSE_CODE_NO_STATUS = 1005;
let idleTimer;

function setOffline(isOffline) {
  document.getElementById("offline-banner").hidden = !isOffline;
  document.body.classList.toggle("offline", isOffline);
}

// A connection can die without a close event, as when a laptop sleeps. htmx opens a new socket for a new element.
function reconnectSocket() {
  const oldElement = document.getElementById("socket");
  const newElement = oldElement.cloneNode();
  oldElement.replaceWith(newElement);
  htmx.process(newElement);
}

function restartIdleTimer() {
  clearTimeout(idleTimer);
  idleTimer = setTimeout(() => {
    setOffline(true);
    reconnectSocket();
    restartIdleTimer();
  }, IDLE_TIMEOUT_MS);
}

htmx.config.wsReconnectDelay = () => 1000 + Math.random() * 1000;

document.addEventListener("htmx:wsAfterMessage", () => {
  setOffline(false);
  restartIdleTimer();
  const statusSummary = document.querySelector(".status-summary");
  if (statusSummary) document.title = `${statusSummary.textContent} · Agent-Reach`;
});

document.addEventListener("htmx:wsClose", async (event) => {
  // The page closed this socket itself, to open another.
  if (!event.target.isConnected || event.detail.event.code === CLOSE_CODE_NO_STATUS) return;
  setOffline(true);
  const response = await fetch("/", { method: "HEAD" }).catch(() => null);
  if (response?.redirected) location.reload(); // the session has expired
});

// After the session expires, a request is redirected to the login page, which must not be swapped into the table.
document.addEventListener("htmx:beforeSwap", (event) => {
  if (new URL(event.detail.xhr.responseURL).pathname === location.pathname) return;
  event.detail.shouldSwap = false;
  location.reload();
});

restartIdleTimer();
