"""Read-only queries that build the data shown on console pages."""
