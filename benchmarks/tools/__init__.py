"""Benchmarks of tool calls and of the OpenAPI import."""
