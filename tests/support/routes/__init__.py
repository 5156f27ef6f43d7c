"""The relay's routes, and who may use each one."""
