"""Benchmarks of the MCP and A2A servers."""
