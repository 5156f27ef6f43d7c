"""Helpers for the tests of the client library and its CLI."""
