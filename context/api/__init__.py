"""HTTP API for contexts."""
