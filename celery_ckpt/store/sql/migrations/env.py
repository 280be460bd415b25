"""Runs the migrations for Alembic. The `schema` module supplies the connection and the lock."""

from alembic import context
from sqlalchemy.schema import CreateSchema

options = dict(context.config.attributes)
create_schema = options.pop("create_schema")
del options["procedures"]
context.configure(**options)
with context.begin_transaction():
    if create_schema:
        context.execute(CreateSchema(options["version_table_schema"], if_not_exists=True))
    context.run_migrations()
