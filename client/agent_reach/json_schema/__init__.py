"""JSON Schema compilation, validation and rewriting, shared by the client library and the relay."""
