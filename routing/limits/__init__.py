"""Concurrency and rate limits for endpoints, channels and API keys, and their wait queues."""
