"""The relay's server process: the listening socket, the HTTP protocol, child processes and shutdown."""
