"""Aliases: moving them, sending a share to a canary, rolling back, and the record of it all."""

import getpass
import os
import socket
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

import msgspec
from sqlalchemy import Connection, delete, insert, select

from cnnreg.errors import ConflictError, UsageError
from cnnreg.registry import index
from cnnreg.registry.core import Registry
from cnnreg.registry.records import Version
from cnnreg.registry.references import DEFAULT_ALIAS, Reference
from cnnreg.registry.schema import aliases, moves, now, versions

ABSENT = 0  # as `expect`: the alias must not exist yet

Action = Literal["move", "canary", "end canary", "rollback", "remove"]


class Move(msgspec.Struct, frozen=True):
    """One line of history. A canary starts from the stable version, and ends back to it."""

    name: str
    alias: str
    action: Action
    source: int | None = msgspec.field(name="from")
    target: int | None = msgspec.field(name="to")
    share: float | None
    actor: str
    time: datetime


@dataclass(frozen=True)
class _State:
    number: int
    earlier: list[int]
    canary: int | None = None
    share: float = 0


def parse_alias(text: str) -> Reference:
    reference = Reference.parse(text)
    if reference.alias is None:
        raise UsageError(
            f"{text} is not an alias: write NAME@ALIAS, such as {reference.name}@{DEFAULT_ALIAS}"
        )
    return reference


def move(
    registry: Registry, alias: str, number: int, *, share: float = 100, expect: int | None = None
) -> Move | None:
    """Send `share` percent of an alias's images to a version. Returns None if that is so already.

    Below 100 the version is a canary beside the stable one; 100 makes it the stable one, and ends any canary.
    With `expect`, the move happens only if that is the stable version now.
    """
    reference = parse_alias(alias)
    if not 0 <= share <= 100:
        raise UsageError(f"a share is a percentage from 0 to 100, not {share:g}")
    with registry.database.writing(urgent=True) as connection:
        _eligible(connection, reference, number)
        old = _read(connection, reference, expect)
        if share == 100:
            if old is None:
                return _write(connection, reference, _State(number, []), "move", None, number)
            if number == old.number:
                return _end_canary(connection, reference, old)
            new = _State(number, [*old.earlier, old.number])
            return _write(connection, reference, new, "move", old.number, number)
        if old is None:
            raise ConflictError(
                f"a canary needs a stable version beside it: first `cnnreg alias {reference} N`"
            )
        if number == old.number:
            raise ConflictError(f"{reference} points at version {number} already: a canary must be another")
        if share == 0:
            return _end_canary(connection, reference, old) if number == old.canary else None
        new = _State(old.number, old.earlier, number, share)
        return None if new == old else _write(connection, reference, new, "canary", old.number, number)


def rollback(registry: Registry, alias: str, *, expect: int | None = None) -> Move:
    """Undo a removal, or end the canary if there is one; else step back, one version further each time."""
    reference = parse_alias(alias)
    with registry.database.writing(urgent=True) as connection:
        old = _read(connection, reference, expect)
        if old is None:
            return _bring_back(connection, reference)
        if ended := _end_canary(connection, reference, old):
            return ended
        new = _step_back(connection, reference.name, old.earlier, old.number)
        if new is None:
            raise ConflictError(f"{reference} has no version to roll back to; it stays at {old.number}")
        return _write(connection, reference, new, "rollback", old.number, new.number)


def remove(registry: Registry, alias: str, *, expect: int | None = None, force: bool = False) -> Move:
    """Remove an alias. It takes `force` if the bare name would then lead elsewhere."""
    reference = parse_alias(alias)
    with registry.database.writing(urgent=True) as connection:
        old, name = _read_existing(connection, reference, expect), reference.name
        if reference.alias == DEFAULT_ALIAS and not force:
            newest = index.newest(connection, versions.c.name == name, index.LIVE, index.TRAINED)
            if newest and (old.canary or newest.number != old.number):
                raise ConflictError(
                    f"without {reference}, all images for {name} would go to the newest version, {newest}; "
                    "add --force if you mean that"
                )
        return _write(connection, reference, None, "remove", old.number, None)


def contenders(
    registry: Registry, alias: str, number: int, *, expect: int | None = None
) -> tuple[Version, Version]:
    """The stable version and the one that would replace it, for a comparison before a `move`."""
    reference = parse_alias(alias)
    with registry.database.reading() as connection:
        candidate = _eligible(connection, reference, number)
        state = _read(connection, reference, expect)
        if state is None:
            raise ConflictError(
                f"{reference} has no version to compare {candidate} with: first set it without --gate"
            )
        return index.numbered(connection, reference.name, state.number), candidate


def history(registry: Registry, name: str) -> list[Move]:
    """The moves of `name@alias`, or of all of a name's aliases, oldest first."""
    reference = Reference.parse(name)
    if reference.number is not None:
        raise UsageError(f"history is kept by NAME or NAME@ALIAS: try `cnnreg history {reference.name}`")
    query = select(*moves.c[Move.__struct_fields__]).filter_by(name=reference.name).order_by(moves.c.id)
    if reference.alias:
        query = query.filter_by(alias=reference.alias)
    with registry.database.reading() as connection:
        found = [Move(*row) for row in connection.execute(query)]
        if not found and (reference.alias or not index.newest(connection, versions.c.name == reference.name)):
            raise index.not_found(connection, reference)
    return found


def check_unused(connection: Connection, version: Version) -> None:
    """Raise if an alias leads to the version, or would after one rollback."""
    for alias in connection.scalars(select(aliases.c.alias).filter_by(name=version.name)).all():
        reference = Reference(version.name, alias=alias)
        state = _read_existing(connection, reference, None)
        previous = _step_back(connection, version.name, state.earlier, state.number)
        if version.number == state.canary:
            raise ConflictError(
                f"{version} is the canary of {reference}: `cnnreg rollback {reference}` ends it"
            )
        if version.number == state.number or (previous and version.number == previous.number):
            relation = "points at" if version.number == state.number else "would roll back to"
            raise ConflictError(
                f"{reference} {relation} {version}: move it on, or `cnnreg alias {reference} --remove`"
            )


def _eligible(connection: Connection, reference: Reference, number: int) -> Version:
    version = index.numbered(connection, reference.name, number)
    if not version.manifest.trained:
        raise ConflictError(f"{version} is untrained and its answers are random, so no alias may point at it")
    return version


def _step_back(connection: Connection, name: str, earlier: list[int], current: int | None) -> _State | None:
    for position, number in reversed(list(enumerate(earlier))):
        if number != current and index.newest(connection, index.is_version(name, number), index.LIVE):
            return _State(number, earlier[:position])
    return None


def _bring_back(connection: Connection, reference: Reference) -> Move:
    """Make a removed alias again, with the past that its history shows, but without any canary."""
    query = select(*moves.c["action", "source", "target"]).filter_by(
        name=reference.name, alias=reference.alias
    )
    stable: list[int] = []  # each version that it could roll back to, then its last
    for action, source, target in connection.execute(query.order_by(moves.c.id)):
        if action == "move":
            stable = [*stable, target] if source else [target]
        elif action == "rollback":
            while stable and stable[-1] != target:
                stable.pop()
    if not stable:
        raise index.not_found(connection, reference)
    state = _step_back(connection, reference.name, stable, None)
    if state is None:
        raise ConflictError(
            f"{reference} was removed, and its versions were deleted; `cnnreg list --deleted` shows what "
            "can be restored"
        )
    return _write(connection, reference, state, "rollback", None, state.number)


def _end_canary(connection: Connection, reference: Reference, old: _State) -> Move | None:
    if old.canary is None:
        return None
    return _write(
        connection, reference, _State(old.number, old.earlier), "end canary", old.canary, old.number
    )


def _read(connection: Connection, reference: Reference, expect: int | None) -> _State | None:
    row = connection.execute(select(aliases).filter_by(name=reference.name, alias=reference.alias)).first()
    if expect not in (None, row.number if row else ABSENT):
        actual = f"points at version {row.number}" if row else "does not exist"
        raise ConflictError(f"{reference} {actual}, but {expect or 'none'} was expected; nothing changed")
    return _State(row.number, row.earlier, row.canary, row.share) if row else None


def _read_existing(connection: Connection, reference: Reference, expect: int | None) -> _State:
    state = _read(connection, reference, expect)
    if state is None:
        raise index.not_found(connection, reference)
    return state


def _write(
    connection: Connection,
    reference: Reference,
    state: _State | None,
    action: Action,
    source: int | None,
    target: int | None,
) -> Move:
    assert reference.alias is not None
    key = {"name": reference.name, "alias": reference.alias}
    connection.execute(delete(aliases).filter_by(**key))
    if state is not None:
        connection.execute(insert(aliases).values(**key, **vars(state)))
    share = state.share if state and state.canary else None
    made = Move(reference.name, reference.alias, action, source, target, share, _actor(), now())
    connection.execute(insert(moves).values(msgspec.structs.asdict(made)))
    return made


def _actor() -> str:
    if named := os.getenv("CNNREG_ACTOR"):
        return named
    try:
        user = getpass.getuser()
    except KeyError, OSError:  # containers often run as a user with no name
        user = f"uid {os.getuid()}"
    return f"{user}@{socket.gethostname()}"
