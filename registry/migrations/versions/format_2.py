"""Format 2: shadows, an alias's default protocol, notes, accuracy, and the history of versions.

It adds no table, so the privileges that PostgreSQL's roles have been granted still suffice.
"""

from alembic import op
from sqlalchemy import Boolean, Column, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    if op.get_bind().dialect.name == "postgresql":
        # Every transaction reads this table first. Locking the others one by one could deadlock with readers.
        op.execute("LOCK TABLE cnnreg_format")
    op.add_column("cnnreg_versions", Column("note", Text))
    op.add_column("cnnreg_versions", Column("accuracy", Text))
    op.add_column("cnnreg_aliases", Column("shadow", Boolean))
    op.add_column("cnnreg_aliases", Column("default_tta", Text))
    with op.batch_alter_table("cnnreg_moves") as moves:
        moves.alter_column("alias", nullable=True)
        moves.alter_column("actor", nullable=True)
        moves.add_column(Column("default_tta", Text))
        moves.add_column(Column("note", Text))
    for action, time in (("register", "created"), ("delete", "deleted")):
        op.execute(
            "INSERT INTO cnnreg_moves (name, action, target, time) "
            f"SELECT name, '{action}', number, {time} FROM cnnreg_versions WHERE {time} IS NOT NULL"
        )
