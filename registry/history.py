"""The record of who did what to each version and alias, when, and why. It is only ever added to."""

import getpass
import os
import socket
from datetime import datetime
from typing import TYPE_CHECKING, Literal

import msgspec
from sqlalchemy import Connection, FromClause, func, insert, literal, null, or_, select, union_all

from cnnreg.registry import index
from cnnreg.registry.references import Reference, checked_note
from cnnreg.registry.schema import format_of, moves, now, readable, versions

if TYPE_CHECKING:
    from cnnreg.registry.core import Registry

Action = Literal[
    "register",
    "delete",
    "restore",
    "note",
    "move",
    "canary",
    "end canary",
    "shadow",
    "end shadow",
    "default tta",
    "rollback",
    "remove",
    "gate passed",
    "gate refused",
]


class Event(msgspec.Struct, frozen=True):
    """One line of history.

    One about a version has no alias, and the version as its target. A gate, a canary and a shadow start from
    the stable version, and the last two end back to it.
    """

    name: str
    alias: str | None
    action: Action
    source: int | None = msgspec.field(name="from")
    target: int | None = msgspec.field(name="to")
    share: float | None
    actor: str | None  # unknown for what format 1 didn't record
    time: datetime
    default_tta: str | None  # the alias's, afterwards
    note: str | None


def record(
    connection: Connection,
    subject: Reference,
    action: Action,
    source: int | None,
    target: int | None,
    note: str | None = None,
    *,
    share: float | None = None,
    default_tta: str | None = None,
) -> Event:
    """Add an event, in the transaction that makes the change."""
    name, alias, note = subject.name, subject.alias, checked_note(note)
    event = Event(name, alias, action, source, target, share, _actor(), now(), default_tta, note)
    connection.execute(insert(moves).values(msgspec.structs.asdict(event)))
    return event


def events(registry: Registry, reference: str | None = None, *, last: int | None = None) -> list[Event]:
    """List the history of a name, an alias, a version or the whole registry, oldest first."""
    subject = None if reference is None else Reference.parse(reference)
    with registry.database.reading() as connection:
        rows = _all_events(connection)
        query = select(*rows.c[Event.__struct_fields__]).order_by(rows.c.time.desc(), rows.c.id.desc())
        if subject:
            query = query.where(rows.c.name == subject.name)
            if subject.alias:
                query = query.where(rows.c.alias == subject.alias)
            if subject.number is not None:
                query = query.where(or_(rows.c.source == subject.number, rows.c.target == subject.number))
        found = [Event(*row) for row in connection.execute(query.limit(last))]
        if subject and not found:
            raise index.not_found(connection, subject)
    return found[::-1]


def last_changes(registry: Registry) -> dict[str, datetime]:
    """Return the time of each name's newest event."""
    with registry.database.reading() as connection:
        rows = _all_events(connection)
        query = select(rows.c.name, func.max(rows.c.time)).group_by(rows.c.name)
        return dict(connection.execute(query).all())


def _all_events(connection: Connection) -> FromClause:
    """The table of events. For format 1, a query that also has those that its migration will add."""
    if format_of(connection) > 1:
        return moves
    parts = [readable(connection, moves)]
    for action, time in (("register", versions.c.created), ("delete", versions.c.deleted)):
        known = {
            "name": versions.c.name,
            "action": literal(action),
            "target": versions.c.number,
            "time": time,
        }
        parts.append(select(*(known.get(each.name, null()) for each in moves.c)).where(time.is_not(None)))
    return union_all(*parts).subquery()


def _actor() -> str:
    if named := os.getenv("CNNREG_ACTOR"):
        return named
    try:
        user = getpass.getuser()
    except KeyError, OSError:  # containers often run as a user with no name
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"
