"""Plans, records and the rules that change them. Pure: no clock, no I/O."""
