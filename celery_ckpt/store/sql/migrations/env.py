"""Alembic's entry point. `schema.upgrade` supplies the connection, the transaction and the lock."""

from alembic import context

context.configure(**context.config.attributes)
context.run_migrations()
