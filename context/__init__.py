"""Contexts: stored conversations, and windows over them that fit a token budget."""
