"""The `--demo` option: example agents in a child process, and light traffic to them."""
