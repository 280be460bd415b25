"""The boundaries inside a link. Each reads what earlier attempts left, does what is missing, and records it."""
