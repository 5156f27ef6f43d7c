"""The client side of messaging: publish, request-reply and subscribe."""
