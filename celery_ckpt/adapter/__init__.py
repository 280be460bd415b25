"""Binds the engine to one Celery app."""
