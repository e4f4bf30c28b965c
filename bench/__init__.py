"""Benchmarks against a loopback stand-in. Run each from the root, as `python -m bench.NAME`."""
