"""Code that the benchmarks share, and helper scripts that they run as subprocesses."""
