"""Times dimpipe beside its peers. Run it with `make benchmarks`, or `python -m benchmarks`."""
