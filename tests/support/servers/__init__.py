"""Real servers, started from installed programs on free loopback ports."""
