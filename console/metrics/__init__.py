"""Prometheus metrics for `GET /metrics`."""
