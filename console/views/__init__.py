"""Console views. Each checks permissions, calls an action or a query, and renders the result."""
