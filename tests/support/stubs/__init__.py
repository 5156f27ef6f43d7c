"""Stub agents, brokers and dispatcher collaborators."""
