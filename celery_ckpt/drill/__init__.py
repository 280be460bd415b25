"""`celery ckpt drill`: a user's own chain, on workers of its own that are killed."""
