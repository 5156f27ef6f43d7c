"""Transports that carry an outbound call: pooled HTTP connections, and direct calls to a local handler."""
