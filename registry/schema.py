"""The tables of the present format. A change here needs a migration and a higher FORMAT."""

from datetime import UTC, datetime
from functools import cache
from typing import Any

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Connection,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    MetaData,
    Select,
    Table,
    Text,
    TypeDecorator,
    cast,
    null,
    select,
)

FORMAT = 2  # also the id of the newest migration
FORMAT_TABLE = "cnnreg_format"  # Alembic's version table


class Moment(TypeDecorator[datetime]):
    """A time in UTC, on SQLite too, which keeps no zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


def now() -> datetime:
    return datetime.now(UTC)


def format_of(connection: Connection) -> int:
    """Return the format that `Database` found as it began this transaction. Only readers see an old one."""
    return int(connection.info.get("format", FORMAT))


def readable(connection: Connection, table: Table) -> Select[*tuple[Any, ...]]:
    """Select all of the table's columns, with nulls for those that this registry's format lacks."""
    return _readable(table, format_of(connection))


@cache  # servers poll, and building a query takes longer than running it
def _readable(table: Table, found: int) -> Select[*tuple[Any, ...]]:
    columns = (
        each if each.info.get("since", 1) <= found else cast(null(), each.type).label(each.name)
        for each in table.c
    )
    return select(*columns)


def _names_a_version(number: str, ondelete: str | None = None) -> ForeignKeyConstraint:
    return ForeignKeyConstraint(["name", number], [versions.c.name, versions.c.number], ondelete=ondelete)


metadata = MetaData()

# One row.
settings = Table(
    "cnnreg_settings",
    metadata,
    Column("id", Text, primary_key=True),  # names the subfolder of blobs that is this registry's alone
    Column("blobs", Text),  # null in a folder registry, which can then be moved
    Column("home", Text),  # the identity of the database that may collect garbage; a copy's differs
)

# A name outlives its versions, so that no number is given out twice.
models = Table(
    "cnnreg_models",
    metadata,
    Column("name", Text, primary_key=True),
    Column("last_number", Integer, nullable=False),
)

# A manifest's labels and synsets are most of its size, so versions share them.
classes = Table(
    "cnnreg_classes",
    metadata,
    Column("sha256", Text, primary_key=True),
    Column("content", Text, nullable=False),  # JSON: [labels, synsets]
)

versions = Table(
    "cnnreg_versions",
    metadata,
    Column("name", Text, ForeignKey(models.c.name), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("network", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("fingerprint", Text),
    Column("created", Moment, nullable=False),
    Column("deleted", Moment),
    Column("classes", Text, ForeignKey(classes.c.sha256), nullable=False),
    Column("manifest", Text, nullable=False),  # JSON, less its classes
    Column("note", Text, info={"since": 2}),
    # JSON: the gist of its newest evaluation, so that a list needn't read whole ones.
    Column("accuracy", Text, info={"since": 2}),
    Index("cnnreg_versions_by_fingerprint", "name", "fingerprint"),
)

attachments = Table(
    "cnnreg_attachments",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("number", Integer, nullable=False),
    Column("kind", Text, nullable=False),
    Column("created", Moment, nullable=False),
    Column("result", Text, nullable=False),  # JSON
    _names_a_version("number", ondelete="CASCADE"),
    Index("cnnreg_attachments_by_version", "name", "number"),
)

aliases = Table(
    "cnnreg_aliases",
    metadata,
    Column("name", Text, primary_key=True),
    Column("alias", Text, primary_key=True),
    Column("number", Integer, nullable=False),
    Column("canary", Integer),  # the candidate, which may be a shadow instead
    Column("share", Double, nullable=False),
    Column("earlier", JSON, nullable=False),  # the numbers that rollback returns to, oldest first
    Column("shadow", Boolean, info={"since": 2}),
    Column("default_tta", Text, info={"since": 2}),
    _names_a_version("number"),
    _names_a_version("canary"),
)

# The history of aliases and versions. It is only ever added to, and outlives the versions that it names.
moves = Table(
    "cnnreg_moves",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False),
    Column("alias", Text),
    Column("action", Text, nullable=False),
    Column("source", Integer),
    Column("target", Integer),
    Column("share", Double),
    Column("actor", Text),
    Column("time", Moment, nullable=False),
    Column("default_tta", Text, info={"since": 2}),
    Column("note", Text, info={"since": 2}),
    Index("cnnreg_moves_by_name", "name"),
)
