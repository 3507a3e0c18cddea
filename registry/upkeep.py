"""Deleting and restoring versions, collecting garbage, and checking the files."""

from collections import defaultdict
from datetime import timedelta
from typing import Literal

import msgspec
import sqlalchemy as sql

from cnnreg.errors import ConflictError, NotFoundError, UsageError, listing
from cnnreg.registry import aliases, history, index, markers
from cnnreg.registry.blobs import BLOB_NAME, BlobStore
from cnnreg.registry.core import Registry
from cnnreg.registry.manifest import Blob
from cnnreg.registry.records import Version
from cnnreg.registry.references import Reference
from cnnreg.registry.schema import classes, models, now, settings, versions
from cnnreg.storage.atomic import PARTIAL_NAME
from cnnreg.storage.store import Entry

GRACE = timedelta(days=7)  # time to notice a mistaken delete, and to restore
PARTIAL_GRACE = timedelta(days=1)  # however short the grace, a file may still be being written
_MARKERS_PER_LOCK = 200  # so that other writers get their turn


class Collected(msgspec.Struct, frozen=True):
    versions: list[str]
    files: int
    size: int


class Problem(msgspec.Struct, frozen=True):
    model: str
    file: str
    problem: Literal["missing", "altered"]
    location: str


class Verified(msgspec.Struct, frozen=True):
    versions: int
    files: int
    problems: list[Problem]


def delete(registry: Registry, reference: str, note: str | None = None) -> Version:
    """Hide a version. Its files stay until `collect_garbage`."""
    name, number = _parse_numbered(reference)
    with registry.database.writing(urgent=True) as connection:
        version = index.numbered(connection, name, number)
        aliases.check_unused(connection, version)
        connection.execute(sql.update(versions).where(index.is_version(name, number)).values(deleted=now()))
        history.record(connection, Reference(name), "delete", None, number, note)
    return version


def restore(registry: Registry, reference: str, note: str | None = None) -> Version:
    """Bring back a deleted version that `collect_garbage` has not yet removed."""
    name, number = _parse_numbered(reference)
    with registry.database.writing() as connection:
        deleted = sql.update(versions).where(index.is_version(name, number), ~index.LIVE)
        if connection.execute(deleted.values(deleted=None)).rowcount:
            history.record(connection, Reference(name), "restore", None, number, note)
        version = index.newest(connection, index.is_version(name, number))
        if version is None:
            raise NotFoundError(
                f"there is no {reference} to restore; `cnnreg list --deleted` shows what can be"
            )
    return version


def _parse_numbered(text: str) -> tuple[str, int]:
    reference = Reference.parse(text)
    if reference.number is None:
        raise UsageError(f"give the version by its number, as {reference.name}:3; `cnnreg list` shows them")
    return reference.name, reference.number


def collect_garbage(
    registry: Registry, grace: timedelta = GRACE, *, dry_run: bool = False, adopt: bool = False
) -> Collected:
    """Remove for good the versions deleted, and the unused files written, more than `grace` ago.

    Refuses if another database may use the same files: a copy of this one, or its original.
    `adopt` declares that no other does any more.
    """
    if _never_used(registry):
        return Collected([], 0, 0)
    store, marker_store = registry.store(), registry.marker_store()
    cutoff = now() - grace
    expired = versions.c.deleted <= cutoff
    # Versions go first, in a transaction of their own: a crash then leaves spare files, never missing ones.
    with registry.database.writing(urgent=True) as connection:
        marked = markers.stored(marker_store)
        _check_sole_user(registry, connection, store, marked, adopt)
        rows = connection.execute(sql.select(*versions.c["name", "number"]).where(expired))
        removed = [f"{name}:{number}" for name, number in sorted(map(tuple, rows))]
        connection.execute(sql.delete(versions).where(expired))
        connection.execute(sql.delete(classes).where(classes.c.sha256.not_in(sql.select(versions.c.classes))))
        used = _used(connection)
        known = markers.known(connection)
        if dry_run:
            connection.rollback()
        else:
            marker_store.remove(marked - known)

    def is_garbage(entry: Entry) -> bool:
        if PARTIAL_NAME.fullmatch(entry.name):
            return entry.written <= min(cutoff, now() - PARTIAL_GRACE)
        return bool(BLOB_NAME.fullmatch(entry.name)) and entry.written <= cutoff and entry.name not in used

    garbage = list(filter(is_garbage, store.entries()))
    if not dry_run:
        # Under the write lock no version can appear, and `register` looks for its files again under it.
        with registry.database.writing() as connection:
            used = _used(connection)
            garbage = list(filter(is_garbage, garbage))
            store.remove(entry.name for entry in garbage)
        _write_markers(registry, marker_store, sorted(known - marked))
    return Collected(removed, len(garbage), sum(entry.size for entry in garbage))


def _write_markers(registry: Registry, marker_store: BlobStore, missing: list[str]) -> None:
    """Add the markers that a crash or an earlier release left out."""
    for start in range(0, len(missing), _MARKERS_PER_LOCK):
        with registry.database.writing() as connection:
            for marker in markers.known(connection).intersection(missing[start : start + _MARKERS_PER_LOCK]):
                marker_store.touch(marker)


def _never_used(registry: Registry) -> bool:
    """Before its first version, a registry may not have a store yet."""
    if not registry.database.backend.may_exist():
        raise NotFoundError(f"there is no registry at {registry}")
    with registry.database.reading() as connection:
        return connection.scalar(sql.select(models.c.name).limit(1)) is None


def _check_sole_user(
    registry: Registry, connection: sql.Connection, store: BlobStore, marked: set[str], adopt: bool
) -> None:
    """Raise if another database may use the files, unless `adopt`. Records this one as their owner."""
    here = registry.database.backend.identity(connection)
    home = connection.scalar(sql.select(settings.c.home))
    foreign = sorted(marked - markers.known(connection))
    from_0_1 = home == here.rpartition("/")[0]  # that release's identity, which a clone shares
    if unknown := markers.as_references(foreign):
        doubt = f"is a copy of another database, or has one, and lacks its versions {listing(unknown, 5)}"
    elif home != here and not from_0_1:
        doubt = "is a copy of another database, or has been through a crash or a failover"
    elif foreign:
        doubt = "has been replaced by a copy"
    elif from_0_1 and _has_later_files(connection, store):
        doubt = "doesn't know the newest files, which a failed export or another database has left"
    else:
        doubt = ""
    if doubt and not adopt:
        raise ConflictError(
            f"{registry} {doubt}, so nothing was removed; if no other database uses the files in "
            f"{store} any more, run `cnnreg gc --adopt`"
        )
    if home != here:
        connection.execute(sql.update(settings).values(home=here))


def _has_later_files(connection: sql.Connection, store: BlobStore) -> bool:
    """Whether an unused file is newer than every version: the only sign of versions without markers."""
    used, newest = _used(connection), connection.scalar(sql.select(sql.func.max(versions.c.created)))
    unused = (
        entry for entry in store.entries() if BLOB_NAME.fullmatch(entry.name) and entry.name not in used
    )
    # S3 cuts a file's time to the second.
    return any(newest is None or entry.written >= newest.replace(microsecond=0) for entry in unused)


def _used(connection: sql.Connection) -> set[str]:
    return {blob.sha256 for blob in _holders(connection)}


def _holders(
    connection: sql.Connection, *conditions: sql.ColumnElement[bool]
) -> dict[Blob, list[tuple[str, str]]]:
    """For each blob, the versions that hold it and their names for it."""
    holders = defaultdict(list)
    query = (
        sql.select(*versions.c["name", "number", "manifest"]).where(*conditions).order_by("name", "number")
    )
    for row in connection.execute(query):
        for filename, blob in index.decode_manifest(row).files.items():
            holders[blob].append((f"{row.name}:{row.number}", filename))
    return holders


def verify(registry: Registry) -> Verified:
    """Hash the stored files (not cached copies) of every version that isn't deleted, each file once."""
    if _never_used(registry):
        return Verified(0, 0, [])
    store = registry.store()
    with registry.database.reading() as connection:
        index.check_classes(connection)
        holders = _holders(connection, index.LIVE)
    faults = {blob: found for blob in holders if (found := store.measure(blob)) != blob}
    # A version that has been deleted and collected meanwhile is no fault.
    with registry.database.reading() as connection:
        problems = [
            Problem(model, filename, "altered" if faults[blob] else "missing", f"{store}/{blob.sha256}")
            for blob, files in _holders(connection, index.LIVE).items()
            if blob in faults
            for model, filename in files
        ]
    checked = {model for files in holders.values() for model, _ in files}
    return Verified(len(checked), len(holders), problems)
