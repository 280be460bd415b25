"""Holds what is particular to each SQL database."""
