"""Database access from the event loop: thread pools, group commit and timeouts."""
