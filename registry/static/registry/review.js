// Reload the previews of the review page when the selected API keys or the merge target change.
const form = document.querySelector("form.review");
let pendingRequest;

form.addEventListener("change", async (event) => {
  if (!["keys", "into"].includes(event.target.name)) return;
  pendingRequest?.abort();
  const { signal } = (pendingRequest = new AbortController());
  const previews = form.querySelectorAll("[data-preview]");
  const selection = [...new FormData(form)].filter(([name]) => ["keys", "into"].includes(name));
  for (const preview of previews) preview.textContent = "Loading the preview…";
  try {
    const response = await fetch(`?${new URLSearchParams([["preview", "1"], ...selection])}`, { signal });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const preview of previews) {
      preview.replaceChildren(...page.querySelector(`[data-preview=${preview.dataset.preview}]`).childNodes);
    }
  } catch {
    if (signal.aborted) return;
    for (const preview of previews) preview.textContent = "The preview failed to load. Reload the page.";
  }
});
