"""Transports, which implement the channel types."""
