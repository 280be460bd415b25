"""Defines plans, records and the rules that change them. It is pure: no clock and no I/O."""
