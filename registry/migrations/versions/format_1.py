"""Format 1: the first tables."""

import uuid

from alembic import op
from sqlalchemy import JSON, Column, DateTime, Double, ForeignKey, ForeignKeyConstraint, Integer, Text

revision = "1"
down_revision = None

VERSION_KEY = ["cnnreg_versions.name", "cnnreg_versions.number"]


def upgrade() -> None:
    settings = op.create_table(
        "cnnreg_settings", Column("id", Text, primary_key=True), Column("blobs", Text), Column("home", Text)
    )
    op.bulk_insert(settings, [{"id": uuid.uuid4().hex}])
    op.create_table(
        "cnnreg_models",
        Column("name", Text, primary_key=True),
        Column("last_number", Integer, nullable=False),
    )
    op.create_table(
        "cnnreg_classes", Column("sha256", Text, primary_key=True), Column("content", Text, nullable=False)
    )
    op.create_table(
        "cnnreg_versions",
        Column("name", Text, ForeignKey("cnnreg_models.name"), primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("network", Text, nullable=False),
        Column("origin", Text, nullable=False),
        Column("fingerprint", Text),
        Column("created", DateTime(timezone=True), nullable=False),
        Column("deleted", DateTime(timezone=True)),
        Column("classes", Text, ForeignKey("cnnreg_classes.sha256"), nullable=False),
        Column("manifest", Text, nullable=False),
    )
    op.create_table(
        "cnnreg_attachments",
        Column("id", Integer, primary_key=True),
        Column("name", Text, nullable=False),
        Column("number", Integer, nullable=False),
        Column("kind", Text, nullable=False),
        Column("created", DateTime(timezone=True), nullable=False),
        Column("result", Text, nullable=False),
        ForeignKeyConstraint(["name", "number"], VERSION_KEY, ondelete="CASCADE"),
    )
    op.create_table(
        "cnnreg_aliases",
        Column("name", Text, primary_key=True),
        Column("alias", Text, primary_key=True),
        Column("number", Integer, nullable=False),
        Column("canary", Integer),
        Column("share", Double, nullable=False),
        Column("earlier", JSON, nullable=False),
        ForeignKeyConstraint(["name", "number"], VERSION_KEY),
        ForeignKeyConstraint(["name", "canary"], VERSION_KEY),
    )
    op.create_table(
        "cnnreg_moves",
        Column("id", Integer, primary_key=True),
        Column("name", Text, nullable=False),
        Column("alias", Text, nullable=False),
        Column("action", Text, nullable=False),
        Column("source", Integer),
        Column("target", Integer),
        Column("share", Double),
        Column("actor", Text, nullable=False),
        Column("time", DateTime(timezone=True), nullable=False),
    )
    op.create_index("cnnreg_versions_by_fingerprint", "cnnreg_versions", ["name", "fingerprint"])
    op.create_index("cnnreg_attachments_by_version", "cnnreg_attachments", ["name", "number"])
    op.create_index("cnnreg_moves_by_name", "cnnreg_moves", ["name"])
