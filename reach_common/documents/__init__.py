"""Parsing of YAML and JSON documents, with line numbers in errors."""
