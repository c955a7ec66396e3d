"""Benchmarks of streamscale against its peers. Start with `python -m bench --help`."""
