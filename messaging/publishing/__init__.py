"""Accepts published messages: deduplication, correlation, quotas and fan-out."""
