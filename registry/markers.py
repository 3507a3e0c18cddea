"""Markers: what the store remembers of the databases that use its files.

A copy of a database shares the original's files, and neither learns what the other adds. So each version
leaves an empty file beside the store, and so does the database that collects garbage. A marker that a
database can't account for tells it that another one uses the files.

A marker is written after its row is committed and removed before its row is, both under the write lock.
A crash can therefore leave one missing, which `gc` mends, but none that looks like another database's.
"""

import hashlib
import re
from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, select

from cnnreg.registry.blobs import BlobStore
from cnnreg.registry.schema import settings, versions

FOLDER_SUFFIX = ".markers"
_NAME = re.compile(r"(?P<name>.+)\.(?P<number>\d+)\.\d{8}T\d{12}|database-[0-9a-f]{16}")


def of_versions(connection: Connection, *conditions: ColumnElement[bool]) -> set[str]:
    """Name the markers of these versions. Copies give out the same numbers, so the time tells them apart."""
    rows = connection.execute(select(*versions.c["name", "number", "created"]).where(*conditions))
    return {f"{name}.{number}.{created:%Y%m%dT%H%M%S%f}" for name, number, created in rows}


def known(connection: Connection) -> set[str]:
    """Name every marker that this database accounts for."""
    home = str(connection.scalar(select(settings.c.home)))
    return of_versions(connection) | {f"database-{hashlib.sha256(home.encode()).hexdigest()[:16]}"}


def stored(store: BlobStore) -> set[str]:
    return {entry.name for entry in store.entries() if _NAME.fullmatch(entry.name)}


def as_references(markers: Sequence[str]) -> list[str]:
    """Turn each marker of a version into NAME:NUMBER."""
    matches = filter(None, map(_NAME.fullmatch, markers))
    return [f"{found['name']}:{found['number']}" for found in matches if found["name"]]
