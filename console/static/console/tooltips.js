// Tooltips. `data-tooltip` holds one text. `data-tooltips` holds one for each equal-width column, separated by "|".
const tooltip = createOverlay("tooltip");
const columnHighlight = createOverlay("column-highlight");

function createOverlay(id) {
  return document.body.appendChild(Object.assign(document.createElement("div"), { id, hidden: true }));
}

function updateTooltip(event) {
  const target = event.target.closest?.("[data-tooltip], [data-tooltips]");
  tooltip.hidden = !target;
  columnHighlight.hidden = !target?.dataset.tooltips;
  if (!target) return;
  tooltip.textContent = target.dataset.tooltip;
  if (target.dataset.tooltips) {
    const texts = target.dataset.tooltips.split("|");
    const bounds = target.getBoundingClientRect();
    const width = bounds.width / texts.length;
    const index = Math.max(0, Math.min(texts.length - 1, Math.floor((event.clientX - bounds.left) / width)));
    tooltip.textContent = texts[index];
    setGeometry(columnHighlight, { left: bounds.left + index * width, top: bounds.top, width, height: bounds.height });
  }
  setGeometry(tooltip, { left: 0, top: 0 }); // so that it is measured at its full width
  const topIfAbove = event.clientY - tooltip.offsetHeight - 14;
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - 8;
  const left = Math.max(8, Math.min(event.clientX + 12, maxLeft));
  setGeometry(tooltip, { left, top: topIfAbove > 0 ? topIfAbove : event.clientY + 20 });
}

function setGeometry(element, pixelsByProperty) {
  for (const [property, pixels] of Object.entries(pixelsByProperty)) element.style[property] = `${pixels}px`;
}

document.addEventListener("pointermove", updateTooltip);
document.addEventListener("pointerdown", updateTooltip);
document.addEventListener("scroll", () => (tooltip.hidden = columnHighlight.hidden = true), true);
