"""Benchmarks. Each module here is a suite, and `python -m bench --help` lists them."""
