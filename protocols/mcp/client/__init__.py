"""The outbound side of MCP: the relay registers, probes and calls upstream MCP servers."""
