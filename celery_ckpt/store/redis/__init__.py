"""Keeps runs in Redis."""
