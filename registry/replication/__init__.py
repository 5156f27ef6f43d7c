"""Keeps each relay's in-memory caches in sync with the database, and records which relays are alive."""
