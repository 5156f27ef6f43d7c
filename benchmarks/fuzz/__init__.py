"""API fuzzing with Schemathesis: `python -m benchmarks.fuzz`."""
