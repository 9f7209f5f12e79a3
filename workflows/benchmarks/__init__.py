"""dimpipe beside its peers, each as a whole process. Run with `make benchmarks`."""
