"""A soak test with fault injection on real deployments: `python -m benchmarks.soak`."""
