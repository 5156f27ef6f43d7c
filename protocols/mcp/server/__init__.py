"""The inbound side of MCP: `/mcp` serves a caller's tools and capabilities as MCP tools."""
