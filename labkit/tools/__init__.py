"""What makes many runs: sweeps, comparisons, benchmarks and checks."""
