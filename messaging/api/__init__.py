"""HTTP API for messages, subscriptions and dead letters."""
