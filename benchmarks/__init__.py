"""jtile against its peers and against the hardware's limits. Run `python -m benchmarks --help`."""
