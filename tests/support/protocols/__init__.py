"""MCP and A2A clients and servers."""
