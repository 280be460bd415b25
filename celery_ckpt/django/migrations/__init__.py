"""Holds the Django app's migrations."""
