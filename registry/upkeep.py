"""Deleting and restoring versions, collecting garbage, and checking the files."""

from collections import defaultdict
from datetime import timedelta
from typing import Literal

import msgspec
import sqlalchemy as sql

from cnnreg.errors import ConflictError, NotFoundError, UsageError
from cnnreg.registry import aliases, index
from cnnreg.registry.blobs import BLOB_NAME, PARTIAL_NAME, Entry
from cnnreg.registry.core import Registry
from cnnreg.registry.manifest import Blob
from cnnreg.registry.records import Version
from cnnreg.registry.references import Reference
from cnnreg.registry.schema import classes, models, now, settings, versions

GRACE = timedelta(days=7)
PARTIAL_GRACE = timedelta(days=1)  # however short the grace, a file may still be being written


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


def delete(registry: Registry, reference: str) -> Version:
    """Hide a version. Its files stay until `collect_garbage`."""
    name, number = _parse_numbered(reference)
    with registry.database.writing() as connection:
        version = index.numbered(connection, name, number)
        aliases.check_unused(connection, version)
        connection.execute(sql.update(versions).where(index.is_version(name, number)).values(deleted=now()))
    return version


def restore(registry: Registry, reference: str) -> Version:
    name, number = _parse_numbered(reference)
    with registry.database.writing() as connection:
        connection.execute(sql.update(versions).where(index.is_version(name, number)).values(deleted=None))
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

    A copy of a database shares the original's files but doesn't know which are used, so it is refused;
    `adopt` declares that this copy has replaced the original.
    """
    if _never_used(registry):
        return Collected([], 0, 0)
    store = registry.store()
    cutoff = now() - grace
    expired = versions.c.deleted <= cutoff
    # Versions go first, in a transaction of their own: a crash then leaves spare files, never missing ones.
    with registry.database.writing() as connection:
        _check_home(registry, connection, adopt)
        rows = connection.execute(sql.select(*versions.c["name", "number"]).where(expired))
        removed = [f"{name}:{number}" for name, number in sorted(map(tuple, rows))]
        connection.execute(sql.delete(versions).where(expired))
        connection.execute(sql.delete(classes).where(classes.c.sha256.not_in(sql.select(versions.c.classes))))
        used = _used(connection)
        if dry_run:
            connection.rollback()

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
    return Collected(removed, len(garbage), sum(entry.size for entry in garbage))


def _never_used(registry: Registry) -> bool:
    """Before its first version, a registry may not have a store yet."""
    if not registry.database.backend.may_exist():
        raise NotFoundError(f"there is no registry at {registry}")
    with registry.database.reading() as connection:
        return connection.scalar(sql.select(models.c.name).limit(1)) is None


def _check_home(registry: Registry, connection: sql.Connection, adopt: bool) -> None:
    here = registry.database.backend.identity(connection)
    if connection.scalar(sql.select(settings.c.home)) == here:
        return
    if not adopt:
        raise ConflictError(
            f"{registry} is a copy of another database, which may still use the files in {registry.store()}; "
            "if the original is gone, run `cnnreg gc --adopt`"
        )
    connection.execute(sql.update(settings).values(home=here))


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
