"""Benchmarks. Run each with `python -m` from the repository root."""
