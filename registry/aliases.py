"""Aliases: moving them, trying a candidate as a canary or a shadow, and rolling back."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, case, delete, insert, select

from cnnreg.errors import ConflictError, UsageError
from cnnreg.registry import history, index
from cnnreg.registry.core import Registry
from cnnreg.registry.history import Action, Event
from cnnreg.registry.records import Version
from cnnreg.registry.references import DEFAULT_ALIAS, MAX_NOTE_LENGTH, Reference
from cnnreg.registry.schema import aliases, moves, versions

ABSENT = 0  # as `expect`: the alias must not exist yet


@dataclass(frozen=True)
class _State:
    """An alias's row."""

    number: int
    earlier: list[int]
    default_tta: str | None = None
    canary: int | None = None  # the candidate, which may be a shadow instead
    share: float = 0
    shadow: bool = False

    @property
    def role(self) -> str:
        return "shadow" if self.shadow else "canary"

    def without_candidate(self) -> _State:
        return _State(self.number, self.earlier, self.default_tta)


def parse_alias(text: str) -> Reference:
    reference = Reference.parse(text)
    if reference.alias is None:
        raise UsageError(
            f"{text} is not an alias: write NAME@ALIAS, such as {reference.name}@{DEFAULT_ALIAS}"
        )
    return reference


def move(
    registry: Registry,
    alias: str,
    number: int,
    *,
    share: float = 100,
    shadow: bool = False,
    default_tta: str | None = None,
    expect: int | None = None,
    note: str | None = None,
) -> Event | None:
    """Send `share` percent of an alias's images to a version. Returns None if that is so already.

    Below 100 the version is a canary beside the stable one; 100 makes it the stable one, and ends any canary.
    A `shadow` is run on its share, but answers none of it. `default_tta` is as for `set_default_tta`.
    With `expect`, the move happens only if that is the stable version now.
    """
    reference = parse_alias(alias)
    if not 0 <= share <= 100:
        raise UsageError(f"a share is a percentage from 0 to 100, not {share:g}")
    with registry.database.writing(urgent=True) as connection:
        version = _eligible(connection, reference, number)
        old = _read(connection, reference, expect)
        if shadow or share < 100:
            new = _with_candidate(reference, old, version, share, shadow)
        elif old is None:
            new = _State(number, [])
        elif number == old.number:
            new = old.without_candidate()
        else:
            new = _State(number, [*old.earlier, old.number], old.default_tta)
        if default_tta is not None:
            new = replace(new, default_tta=default_tta or None)
        return None if new == old else _change(connection, reference, old, new, note)


def set_default_tta(
    registry: Registry, alias: str, protocol: str, *, expect: int | None = None, note: str | None = None
) -> Event | None:
    """Choose the protocol for callers of the alias who name none; with "", each version's own."""
    reference = parse_alias(alias)
    with registry.database.writing(urgent=True) as connection:
        old = _read_existing(connection, reference, expect)
        new = replace(old, default_tta=protocol or None)
        return None if new == old else _change(connection, reference, old, new, note)


def rollback(registry: Registry, alias: str, *, expect: int | None = None, note: str | None = None) -> Event:
    """Undo a removal, or end the canary or shadow; else step back, one version further each time."""
    reference = parse_alias(alias)
    with registry.database.writing(urgent=True) as connection:
        old = _read(connection, reference, expect)
        if old and old.canary:
            return _change(connection, reference, old, old.without_candidate(), note)
        if old is None:
            new = _before_removal(connection, reference)
        elif previous := _step_back(connection, reference.name, old.earlier, old.number):
            new = previous
        else:
            raise ConflictError(f"{reference} has no version to roll back to; it stays at {old.number}")
        new = replace(new, default_tta=_last_default_tta(connection, reference, new.number))
        return _write(connection, reference, new, "rollback", old.number if old else None, new.number, note)


def remove(
    registry: Registry, alias: str, *, expect: int | None = None, force: bool = False, note: str | None = None
) -> Event:
    """Remove an alias. It takes `force` if the bare name would then lead elsewhere."""
    reference = parse_alias(alias)
    with registry.database.writing(urgent=True) as connection:
        old, name = _read_existing(connection, reference, expect), reference.name
        if reference.alias == DEFAULT_ALIAS and not force:
            newest = index.newest(connection, versions.c.name == name, index.LIVE, index.TRAINED)
            if newest and ((old.canary and not old.shadow) or newest.number != old.number):
                raise ConflictError(
                    f"without {reference}, all images for {name} would go to the newest version, {newest}; "
                    "add --force if you mean that"
                )
        return _write(connection, reference, None, "remove", old.number, None, note)


def contenders(
    registry: Registry, alias: str, number: int, *, expect: int | None = None
) -> tuple[Version, Version]:
    """Return the stable version and the one that would replace it, to compare them before a `move`."""
    reference = parse_alias(alias)
    with registry.database.reading() as connection:
        candidate = _eligible(connection, reference, number)
        state = _read(connection, reference, expect)
        if state is None:
            raise ConflictError(
                f"{reference} has no version to compare {candidate} with: first set it without --gate"
            )
        return index.numbered(connection, reference.name, state.number), candidate


def record_gate(
    registry: Registry,
    alias: str,
    current: Version,
    candidate: Version,
    result: Mapping[str, Any],
    refusal: str | None,
) -> None:
    """Attach a gate's figures to the candidate, and put its verdict in the alias's history."""
    reference, reason = parse_alias(alias), refusal and refusal[:MAX_NOTE_LENGTH]
    action: Action = "gate refused" if refusal else "gate passed"
    with registry.database.writing() as connection:
        index.attach(connection, candidate, index.GATE, {**result, "alias": reference.alias})
        history.record(connection, reference, action, current.number, candidate.number, reason)


def check_unused(connection: Connection, version: Version) -> None:
    """Raise if an alias leads to the version, or would after one rollback."""
    for alias in connection.scalars(select(aliases.c.alias).filter_by(name=version.name)).all():
        reference = Reference(version.name, alias=alias)
        state = _read_existing(connection, reference, None)
        previous = _step_back(connection, version.name, state.earlier, state.number)
        if version.number == state.canary:
            raise ConflictError(
                f"{version} is the {state.role} of {reference}: `cnnreg rollback {reference}` ends it"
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


def _with_candidate(
    reference: Reference, old: _State | None, version: Version, share: float, shadow: bool
) -> _State:
    role, number = "shadow" if shadow else "canary", version.number
    if old is None:
        raise ConflictError(f"a {role} needs a stable version beside it: first `cnnreg alias {reference} N`")
    if number == old.number:
        raise ConflictError(f"{reference} points at version {number} already: a {role} must be another")
    if share == 0:
        return old.without_candidate() if number == old.canary else old
    if shadow and not version.manifest.labels:
        raise UsageError(f"{version} is a backbone, and a shadow is compared by its classes")
    if shadow and not old.shadow and old.canary not in (None, number):
        raise ConflictError(
            f"{reference} has the canary {version.name}:{old.canary}, and takes one candidate at a time: "
            f"promote it, or end it with `cnnreg rollback {reference}`"
        )
    return replace(old, canary=number, share=share, shadow=shadow)


def _step_back(connection: Connection, name: str, earlier: list[int], current: int | None) -> _State | None:
    for position, number in reversed(list(enumerate(earlier))):
        if number != current and index.newest(connection, index.is_version(name, number), index.LIVE):
            return _State(number, earlier[:position])
    return None


def _before_removal(connection: Connection, reference: Reference) -> _State:
    """A removed alias, with the past that its history shows, but without any candidate."""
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
    return state


def _last_default_tta(connection: Connection, reference: Reference, number: int) -> str | None:
    """The default protocol that the alias had when this version was last its stable one."""
    stable_afterwards = case(
        (moves.c.action.in_(["canary", "shadow"]), moves.c.source),
        (~moves.c.action.startswith("gate"), moves.c.target),
    )
    query = select(moves.c.default_tta).filter_by(name=reference.name, alias=reference.alias)
    newest = query.where(stable_afterwards == number).order_by(moves.c.id.desc()).limit(1)
    protocol: str | None = connection.scalar(newest)
    return protocol


def _read(connection: Connection, reference: Reference, expect: int | None) -> _State | None:
    row = index.alias_row(connection, reference.name, reference.alias)
    if expect not in (None, row.number if row else ABSENT):
        actual = f"points at version {row.number}" if row else "does not exist"
        raise ConflictError(f"{reference} {actual}, but {expect or 'none'} was expected; nothing changed")
    if row is None:
        return None
    return _State(row.number, row.earlier, row.default_tta, row.canary, row.share, bool(row.shadow))


def _read_existing(connection: Connection, reference: Reference, expect: int | None) -> _State:
    state = _read(connection, reference, expect)
    if state is None:
        raise index.not_found(connection, reference)
    return state


def _change(
    connection: Connection, reference: Reference, old: _State | None, new: _State, note: str | None
) -> Event:
    """Write a new state, under the name of its largest difference from the old."""
    step: tuple[Action, int | None, int]
    if old is None or new.number != old.number:
        step = "move", old.number if old else None, new.number
    elif (new.canary, new.share, new.shadow) == (old.canary, old.share, old.shadow):
        step = "default tta", new.number, new.number
    elif new.canary:
        step = "shadow" if new.shadow else "canary", new.number, new.canary
    else:
        step = "end shadow" if old.shadow else "end canary", old.canary, new.number
    action, source, target = step
    return _write(connection, reference, new, action, source, target, note)


def _write(
    connection: Connection,
    reference: Reference,
    state: _State | None,
    action: Action,
    source: int | None,
    target: int | None,
    note: str | None,
) -> Event:
    key = {"name": reference.name, "alias": reference.alias}
    connection.execute(delete(aliases).filter_by(**key))
    if state is None:
        return history.record(connection, reference, action, source, target, note)
    connection.execute(insert(aliases).values(**key, **vars(state)))
    return history.record(
        connection,
        reference,
        action,
        source,
        target,
        note,
        share=state.share or None,
        default_tta=state.default_tta,
    )
