"""Helpers for the tests and benchmarks: relays, database servers, API clients and stub agents."""
