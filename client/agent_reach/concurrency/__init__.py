"""Threads, event loops and the primitives that let sync and async callers share one implementation."""
