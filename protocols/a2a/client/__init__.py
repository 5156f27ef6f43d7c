"""The outbound side of A2A: the relay registers, probes and calls upstream A2A agents."""
