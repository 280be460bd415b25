"""Reads runs and acts on them. The command line and the dashboard call nothing below this."""
