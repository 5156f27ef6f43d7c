"""The `agent-reach` command-line interface."""
