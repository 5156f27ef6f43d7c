"""Registry events for the applications above it. Receivers run in the transaction of the action."""

from django.dispatch import Signal

# Arguments: `name`, the API key name that has no active API key left, and `actor`, the journal actor.
last_api_key_revoked = Signal()
