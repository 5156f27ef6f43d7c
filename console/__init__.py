"""The operator console: pages, live updates, findings, alerts and Prometheus metrics."""
