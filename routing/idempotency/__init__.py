"""Handling of the Idempotency-Key header."""
