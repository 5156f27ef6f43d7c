"""Context windows: selects the messages of a history that fit a token budget."""
