// After a fast response, the second click of a double click reaches the next page. That page has a new CSRF token, so
// the relay would run it as a new submission, possibly of another button. `detail` is the click count, across pages.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
});
