"""Alembic migrations: revision N makes format N. `Database` runs them."""
