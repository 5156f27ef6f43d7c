"""Clients of a relay's API and pages."""
