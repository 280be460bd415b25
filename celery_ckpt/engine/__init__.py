"""Claim, run, commit and recover. It reaches Celery only through a `Courier`."""
