"""Infrastructure shared by the relay's applications. It imports only Django, libraries and `agent_reach`."""
