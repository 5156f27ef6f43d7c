"""The relay's data plane: routing table, dispatcher, transports, limits, health checks and statistics."""
