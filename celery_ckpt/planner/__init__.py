"""Compiles Celery's signatures to a plan. What a run could not honour is refused before anything is stored."""
