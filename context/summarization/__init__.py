"""Rolling summaries of the history, generated in the background."""
