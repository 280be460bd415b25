"""Ratios from one run, on servers that it starts, and the soak. See docs/benchmarks.md."""
