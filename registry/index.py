"""Versions in the index: finding, listing and adding them, inside the caller's transaction."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import ColumnElement, Connection, Row, and_, bindparam, case, func, insert, select, update

from cnnreg.errors import ConflictError, IntegrityError, NotFoundError, listing
from cnnreg.registry.manifest import Manifest
from cnnreg.registry.records import Accuracy, Route, Summary, Version
from cnnreg.registry.references import DEFAULT_ALIAS, Reference
from cnnreg.registry.schema import aliases, attachments, classes, models, now, readable, versions

LIVE = versions.c.deleted.is_(None)
TRAINED = versions.c.origin != "untrained"

EVALUATION, TUNING, GATE = "evaluation", "tuning", "gate"  # kinds of attachment

_TUNINGS = (
    select(attachments.c.result)
    .filter_by(name=bindparam("name"), number=bindparam("number"), kind=TUNING)
    .order_by(attachments.c.id)
)

_Classes = tuple[tuple[str, ...], tuple[str, ...]]


class _Training(msgspec.Struct):
    accuracy: float | None = None
    balanced_accuracy: float | None = None


class _Details(msgspec.Struct):
    training: _Training = msgspec.field(default_factory=_Training)


class _TrainedManifest(msgspec.Struct):
    """The little of a manifest that a list needs."""

    details: _Details


def is_version(name: str, number: int) -> ColumnElement[bool]:
    return and_(versions.c.name == name, versions.c.number == number)


def decode_manifest(row: Row[*tuple[Any, ...]]) -> Manifest:
    """Decode a row's manifest, which lacks its labels and synsets."""
    try:
        return msgspec.json.decode(row.manifest, type=Manifest)
    except msgspec.DecodeError as error:
        raise IntegrityError(f"the manifest of {row.name}:{row.number} is damaged: {error}") from None


def newest(connection: Connection, *conditions: ColumnElement[bool]) -> Version | None:
    """Load the highest-numbered version that meets the conditions, deleted or not."""
    query = readable(connection, versions).add_columns(classes.c.content).join(classes).where(*conditions)
    row = connection.execute(query.order_by(versions.c.number.desc()).limit(1)).first()
    if row is None:
        return None
    if _hash(row.content) != row.classes:
        raise IntegrityError(
            f"the labels of {row.name}:{row.number} are altered: restore the index from a backup"
        )
    labels, synsets = msgspec.json.decode(row.content, type=_Classes)
    manifest = replace(decode_manifest(row), labels=labels, synsets=synsets)
    return Version(row.name, row.number, manifest, row.created, _thresholds(connection, row.name, row.number))


def _thresholds(connection: Connection, name: str, number: int) -> dict[str, float]:
    """Each protocol's threshold, from the newest tuning that has it."""
    tunings = map(msgspec.json.decode, connection.scalars(_TUNINGS, {"name": name, "number": number}))
    return {protocol: lead for each in tunings for protocol, lead in each.get("thresholds", {}).items()}


def find(connection: Connection, name: str, fingerprint: str | None) -> Version | None:
    if fingerprint is None:
        return None
    return newest(connection, versions.c.name == name, versions.c.fingerprint == fingerprint, LIVE)


def numbered(connection: Connection, name: str, number: int) -> Version:
    """Load a live version, or raise `NotFoundError`."""
    version = newest(connection, is_version(name, number), LIVE)
    if version is None:
        raise not_found(connection, Reference(name, number))
    return version


def alias_row(connection: Connection, name: str, alias: str | None) -> Row[*tuple[Any, ...]] | None:
    query = readable(connection, aliases).where(aliases.c.name == name, aliases.c.alias == alias)
    return connection.execute(query).first()


def route(connection: Connection, reference: Reference) -> Route:
    """Look up the version that a reference leads to, with any canary or shadow."""
    name = reference.name
    if reference.number is not None:
        return Route(numbered(connection, name, reference.number))
    if alias := alias_row(connection, name, reference.alias or DEFAULT_ALIAS):
        candidate = numbered(connection, name, alias.canary) if alias.canary else None
        canary, shadow = (None, candidate) if alias.shadow else (candidate, None)
        return Route(numbered(connection, name, alias.number), canary, alias.share, shadow, alias.default_tta)
    version = None if reference.alias else newest(connection, versions.c.name == name, LIVE, TRAINED)
    if version is None:
        raise not_found(connection, reference)
    return Route(version)


def not_found(connection: Connection, reference: Reference) -> NotFoundError:
    """Make the error that says why a reference leads nowhere, and what exists instead."""
    name = reference.name
    if reference.number is not None and newest(connection, is_version(name, reference.number)):
        return NotFoundError(f"{reference} was deleted; `cnnreg restore {reference}` brings it back")
    live = select(versions.c.number).where(versions.c.name == name, LIVE)
    numbers = connection.scalars(live.order_by(versions.c.number.desc())).all()
    if not numbers:
        names = sorted(connection.scalars(select(versions.c.name).where(LIVE).distinct()))
        known = f"the models are: {listing(names)}" if names else "add one with `cnnreg export`"
        return NotFoundError(f"there is no model {name} in the registry; {known}")
    if reference.alias:
        names = sorted(connection.scalars(select(aliases.c.alias).where(aliases.c.name == name)))
        return NotFoundError(f"there is no alias {reference}; the aliases of {name} are: {listing(names)}")
    if reference.number is None:
        return NotFoundError(
            f"{name} has only untrained versions, whose answers are random: "
            f"ask for one by its number, as {name}:{numbers[0]}"
        )
    return NotFoundError(f"there is no version {reference}; the versions of {name} are: {listing(numbers)}")


def summaries(connection: Connection, *conditions: ColumnElement[bool]) -> list[Summary]:
    stable: dict[tuple[str, int], tuple[str, ...]] = defaultdict(tuple)
    canaries, shadows = (defaultdict[tuple[str, int], dict[str, float]](dict) for _ in range(2))
    for row in connection.execute(readable(connection, aliases).order_by(aliases.c.alias)):
        stable[row.name, row.number] += (row.alias,)
        if row.canary:
            (shadows if row.shadow else canaries)[row.name, row.canary][row.alias] = row.share

    columns = readable(connection, versions).selected_columns
    attached = (  # for evaluations from before format 2, whose gist isn't kept with the version
        select(attachments.c.result)
        .filter_by(name=versions.c.name, number=versions.c.number, kind=EVALUATION)
        .order_by(attachments.c.id.desc())
        .limit(1)
    )
    query = select(
        *versions.c["name", "number", "network", "origin"],
        TRAINED,
        *versions.c["created", "deleted"],
        columns["note"],
        func.coalesce(columns["accuracy"], attached.scalar_subquery()),
        case((versions.c.origin == "trained", versions.c.manifest)),
    )
    found = []
    for row in connection.execute(query.where(*conditions)):
        name, number, network, origin, trained, created, deleted, note, evaluation, manifest = row
        key, accuracy = (name, number), _accuracy(evaluation, manifest)
        facts = name, number, network, origin, trained, stable[key], canaries[key], created, deleted
        found.append(Summary(*facts, shadows=shadows[key], note=note, accuracy=accuracy))
    # Sorted here, because each database has its own order for text.
    return sorted(found, key=lambda each: (each.name, each.number))


def _accuracy(evaluation: str | None, manifest: str | None) -> Accuracy | None:
    with suppress(msgspec.DecodeError):  # anyone may attach anything, and a list must still be given
        if evaluation:
            return msgspec.json.decode(evaluation, type=Accuracy)
        if manifest:
            held_out = msgspec.json.decode(manifest, type=_TrainedManifest).details.training
            return (
                None if held_out.accuracy is None else Accuracy(held_out.accuracy, held_out.balanced_accuracy)
            )
    return None


def attach(connection: Connection, version: Version, kind: str, result: Mapping[str, Any]) -> None:
    name, number, encoded = version.name, version.number, msgspec.json.encode(result).decode()
    numbered(connection, name, number)
    connection.execute(
        insert(attachments).values(name=name, number=number, kind=kind, created=now(), result=encoded)
    )
    if kind == EVALUATION and (accuracy := _accuracy(encoded, None)):
        gist = msgspec.json.encode(accuracy).decode()
        connection.execute(update(versions).where(is_version(name, number)).values(accuracy=gist))


def check_labels(connection: Connection, name: str, labels: tuple[str, ...]) -> None:
    """Raise if the name's versions have other labels. Deleted ones count, as they can be restored."""
    version = newest(connection, versions.c.name == name)
    if version is None or (held := version.manifest.labels) == labels:
        return
    if len(held) != len(labels):
        difference = f"it has {len(held)} classes, not {len(labels)}"
    else:
        first = next(i for i in range(len(held)) if held[i] != labels[i])
        difference = f"its class {first} is {held[first]!r}, not {labels[first]!r}"
    raise ConflictError(
        f"all versions of a name share their labels, and {version} has others ({difference}): "
        "choose another name with --name"
    )


def add(connection: Connection, name: str, manifest: Manifest) -> Version:
    number = _next_number(connection, name)
    bare = replace(manifest, labels=(), synsets=())
    connection.execute(
        insert(versions).values(
            name=name,
            number=number,
            network=manifest.network,
            origin=manifest.origin.kind,
            fingerprint=manifest.fingerprint,
            created=now(),
            classes=_add_classes(connection, manifest),
            manifest=msgspec.json.encode(bare).decode(),
        )
    )
    return numbered(connection, name, number)


def _next_number(connection: Connection, name: str) -> int:
    last: int | None = connection.scalar(select(models.c.last_number).where(models.c.name == name))
    if last is None:
        connection.execute(insert(models).values(name=name, last_number=1))
        return 1
    connection.execute(update(models).where(models.c.name == name).values(last_number=last + 1))
    return last + 1


def _add_classes(connection: Connection, manifest: Manifest) -> str:
    content = msgspec.json.encode((manifest.labels, manifest.synsets)).decode()
    sha256 = _hash(content)
    if connection.scalar(select(classes.c.sha256).where(classes.c.sha256 == sha256)) is None:
        connection.execute(insert(classes).values(sha256=sha256, content=content))
    return sha256


def check_classes(connection: Connection) -> None:
    """Raise if any labels are altered, by loading one version that has each set."""
    for sha256 in connection.scalars(select(classes.c.sha256)).all():
        newest(connection, versions.c.classes == sha256, LIVE)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
