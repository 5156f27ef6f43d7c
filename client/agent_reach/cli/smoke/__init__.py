"""`agent-reach smoke`. To add a check, write a function in checks.py and list it in `CHECKS`."""
