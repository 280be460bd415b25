"""Where runs are kept: one protocol and its implementations."""
