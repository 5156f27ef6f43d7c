"""The tools API. Agent API keys list and call tools; admin API keys also manage tools and credentials."""
