"""Runs links inside a Celery worker. `executor.py` has a link's whole life."""
