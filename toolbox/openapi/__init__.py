"""Conversion of OpenAPI 3.0 and 3.1 documents to `http` tool definitions. This package does no I/O."""
