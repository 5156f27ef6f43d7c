"""The inbound side of A2A: the relay serves each capability as one A2A agent."""
