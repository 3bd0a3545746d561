"""Real components on loopback, for the tests, the demo and the benchmarks."""
