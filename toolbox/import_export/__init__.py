"""Import of tools from tool files and OpenAPI documents, and export to tool files."""
