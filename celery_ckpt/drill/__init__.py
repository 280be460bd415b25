"""Implements `celery ckpt drill`, a chaos test that runs a user's own chain on workers that it kills."""
