"""The stored messages of a context: validation, appending and queries."""
