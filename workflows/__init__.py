"""End-to-end studies and benchmarks."""
