"""MCP and A2A. Each has a `server` package for inbound requests and a `client` package for upstream calls."""
