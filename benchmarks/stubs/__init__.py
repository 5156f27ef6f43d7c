"""Stub upstream servers that the benchmarks run as subprocesses."""
