"""Relays, their databases and their processes."""
