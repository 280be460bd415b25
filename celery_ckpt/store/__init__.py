"""Keeps runs durably. `Store` holds the rules, once, and a `Backend` holds the records."""
