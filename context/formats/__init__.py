"""Chat message formats. Messages are stored in OpenAI's format, and converted to Anthropic's on request."""
