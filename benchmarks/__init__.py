"""Measures streamlogit against its peers. `python -m benchmarks --help` lists the rows."""
