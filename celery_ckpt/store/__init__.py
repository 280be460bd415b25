"""Where runs are kept. `Store` holds the rules, once; a `Backend` holds the records."""
