"""The control plane: endpoints, capabilities, policies, API keys, and the journal of their changes."""
