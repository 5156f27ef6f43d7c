"""HTTP infrastructure: the ASGI handler of the API, server-sent events, connection limits and SSRF protection."""
