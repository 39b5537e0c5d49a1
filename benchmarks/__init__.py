"""Times jaxops beside its peers: `python -m benchmarks --help`."""
