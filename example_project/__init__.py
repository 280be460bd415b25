"""A nightly bank reconciliation on celery_ckpt. Start with tasks.py."""
