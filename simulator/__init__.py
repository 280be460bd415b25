"""A deterministic simulator that searches for double payments. docs/simulator.md explains it."""
