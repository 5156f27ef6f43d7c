"""Authentication and authorization by API key."""
