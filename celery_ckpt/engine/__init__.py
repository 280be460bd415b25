"""Claims, commits and publishes links. It imports no Celery, and reaches it through a `Publisher`."""
