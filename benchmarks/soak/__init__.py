"""Thousands of runs of the example, on real servers and workers, under faults of every kind."""
