"""Alerting: `rules` decides which alerts are due, and `delivery` sends them."""
