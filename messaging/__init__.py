"""Durable publish/subscribe messaging. The database is the only source of truth."""
