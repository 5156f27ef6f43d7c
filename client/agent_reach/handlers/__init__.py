"""Runs the handler functions of endpoints and subscriptions, whichever channel a call arrives on."""
