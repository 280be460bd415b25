"""Each module prints ratios from one run, on servers that it starts. See docs/benchmarks.md."""
