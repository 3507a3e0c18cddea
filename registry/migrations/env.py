"""Alembic runs this inside the write transaction that `Database` has begun."""

from alembic import context

from cnnreg.registry.schema import FORMAT_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=FORMAT_TABLE)
context.run_migrations()
