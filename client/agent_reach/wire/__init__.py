"""Types and encodings that the client library and the relay exchange. This package does no I/O."""
