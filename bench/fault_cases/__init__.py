"""The parts of `bench.faults`: the cases, the worker that meets them, and one file for each library."""
