"""Live page updates: rendering pages as fragments and pushing the changed ones over WebSocket."""
