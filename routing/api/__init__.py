"""The HTTP API for calls, registration, heartbeats and statistics."""
