"""A registry: an index of versions, and the store that holds their files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import platformdirs
from sqlalchemy import Connection, select, update

from cnnreg.errors import ConflictError, IntegrityError, NotFoundError, UsageError, listing
from cnnreg.registry import history, index, markers
from cnnreg.registry.backends import SQLite, backend_at
from cnnreg.registry.blobs import BlobStore, FolderStore
from cnnreg.registry.database import Database
from cnnreg.registry.manifest import MANIFEST_FILE, Manifest
from cnnreg.registry.records import Attachment, Route, Summary, Version
from cnnreg.registry.references import Reference, check_name, checked_note
from cnnreg.registry.schema import attachments, settings, versions


class Registry:
    """Thread-safe and picklable. Nothing is opened until needed, nor created until the first version.

    `location` is a folder or a database URL; by default $CNNREG_REGISTRY, else in the user's data directory.
    `blobs` (by default $CNNREG_BLOBS) tells a new PostgreSQL registry where to keep its files.
    """

    def __init__(self, location: str | Path | None = None, blobs: str | None = None) -> None:
        location = (
            location or os.getenv("CNNREG_REGISTRY") or platformdirs.user_data_path("cnnreg") / "registry"
        )
        self._backend = backend_at(location)
        self._blobs = blobs or os.getenv("CNNREG_BLOBS")
        self._store: BlobStore | None = None
        self.database = Database(self._backend)

    def __str__(self) -> str:
        """Where the registry is, without any password."""
        return str(self._backend)

    def __reduce__(self) -> tuple[Any, ...]:
        return Registry, (self._backend.url.render_as_string(hide_password=False), self._blobs)

    def close(self) -> None:
        """Drop idle database connections."""
        self._backend.engine.dispose()

    def route(self, reference: str) -> Route:
        """Look up where a reference leads now."""
        parsed = Reference.parse(reference)
        with self.database.reading() as connection:
            return index.route(connection, parsed)

    def resolve(self, reference: str) -> Version:
        """Return the version that a reference names; under a canary, the stable one."""
        return self.route(reference).stable

    def find(self, name: str, fingerprint: str | None) -> Version | None:
        """Return the live version of this name that has the fingerprint, if there is one."""
        check_name(name)
        with self.database.reading() as connection:
            return index.find(connection, name, fingerprint)

    def versions(self, name: str | None = None, *, deleted: bool = False) -> list[Summary]:
        """List the versions by name, then number; with `deleted`, those that can be restored instead."""
        if name is not None:
            check_name(name)
        named = [] if name is None else [versions.c.name == name]
        with self.database.reading() as connection:
            return index.summaries(connection, ~index.LIVE if deleted else index.LIVE, *named)

    def summary(self, version: Version) -> Summary:
        with self.database.reading() as connection:
            index.numbered(connection, version.name, version.number)
            return index.summaries(connection, index.is_version(version.name, version.number))[0]

    def file(self, version: Version, filename: str) -> Path:
        """Return a local, read-only copy of a version's file, whose hash has just been checked."""
        files = version.manifest.files
        if filename not in files:
            raise NotFoundError(f"{version} has no {filename}; its files are: {listing(files)}")
        store, blob = self.store(), files[filename]
        path = store.fetch(blob)
        if path is None:
            raise IntegrityError(
                f"{filename} of {version} is missing or altered: put back {store}/{blob.sha256} "
                f"from a backup, or `cnnreg delete {version}` and make it again"
            )
        return path

    def check_labels(self, name: str, labels: Sequence[str]) -> None:
        """Raise if `name` can't take a version with these labels."""
        check_name(name)
        with self.database.reading() as connection:
            index.check_labels(connection, name, tuple(labels))

    def check_writable(self) -> None:
        """Raise now, rather than after long work, if nothing could be registered."""
        if isinstance(self._backend, SQLite) and not self.database.may_exist():
            self._backend.check_creatable()  # the work may yet fail, and must then leave no empty registry
        else:
            self._writable_store().check_writable()

    def register(self, name: str, manifest: Manifest, files: Mapping[str, Path]) -> Version:
        """Add a version, whole or not at all, unless the name has one with this fingerprint."""
        self.check_labels(name, manifest.labels)
        for filename in files:
            check_name(filename, of="file")
        if MANIFEST_FILE in files:
            raise UsageError(f"{MANIFEST_FILE!r} can't name a file of a version: `pull` writes its own")
        if existing := self.find(name, manifest.fingerprint):
            return existing
        store = self._writable_store()
        blobs = {filename: store.put(path) for filename, path in files.items()}
        with self.database.writing() as connection:
            index.check_labels(connection, name, manifest.labels)
            if existing := index.find(connection, name, manifest.fingerprint):
                return existing
            self._remember_blobs(connection)
            for filename, blob in blobs.items():
                # gc may have taken it as unused, but can't while we hold the write lock.
                if not store.holds(blob):
                    blobs[filename] = store.put(files[filename])
            version = index.add(connection, name, msgspec.structs.replace(manifest, files=blobs))
            history.record(connection, Reference(name), "register", None, version.number)
        marker_store = self.marker_store()
        with self.database.writing() as connection:
            for marker in markers.of_versions(connection, index.is_version(name, version.number)):
                marker_store.touch(marker)
        return version

    def attach(self, version: Version, kind: str, result: Mapping[str, Any]) -> None:
        """Store a result, such as an evaluation, with a version."""
        with self.database.writing() as connection:
            index.attach(connection, version, kind, result)

    def annotate(self, version: Version, note: str | None) -> None:
        """Set a version's note; "" removes it, and None does nothing. History keeps the earlier ones."""
        if note is None:
            return
        note, name, number = checked_note(note), version.name, version.number
        with self.database.writing() as connection:
            index.numbered(connection, name, number)
            change = update(versions).where(
                index.is_version(name, number), versions.c.note.is_distinct_from(note)
            )
            if connection.execute(change.values(note=note)).rowcount:
                history.record(connection, Reference(name), "note", None, number, note)

    def attachments(self, version: Version) -> list[Attachment]:
        """List the results attached to a version, oldest first."""
        query = select(attachments).filter_by(name=version.name, number=version.number).order_by("id")
        with self.database.reading() as connection:
            rows = connection.execute(query).all()
        return [Attachment(row.kind, row.created, msgspec.json.decode(row.result)) for row in rows]

    def store(self) -> BlobStore:
        """Open the store that holds the files of registered versions."""
        if self._store is None:
            self._store = self._open_store(*self._place())
        return self._store

    def marker_store(self) -> BlobStore:
        """Open the store of the markers, which is a folder beside the files."""
        registry_id, blobs = self._place()
        return self._open_store(registry_id + markers.FOLDER_SUFFIX, blobs)

    def _place(self) -> tuple[str, str | None]:
        with self.database.reading() as connection:
            row = connection.execute(select(settings)).first()
        if row is None:
            raise NotFoundError(f"there is no registry at {self}")
        return row.id, row.blobs

    def _writable_store(self) -> BlobStore:
        with self.database.writing(create=True) as connection:
            connection.execute(update(settings).values(id=settings.c.id))  # fails if read-only
            row = connection.execute(select(settings)).one()
            return self._open_store(row.id, self._agreed_blobs(row.blobs))

    def _remember_blobs(self, connection: Connection) -> None:
        """Only the first version settles the place, so that a mistyped bucket isn't kept."""
        row = connection.execute(select(settings)).one()
        blobs = self._agreed_blobs(row.blobs)
        if row.home is None:
            connection.execute(update(settings).values(blobs=blobs, home=self._backend.identity(connection)))

    def _agreed_blobs(self, remembered: str | None) -> str | None:
        if isinstance(self._backend, SQLite) or not self._blobs:
            return remembered
        wanted = _normal_blobs(self._blobs)
        if remembered not in (None, wanted):
            raise ConflictError(f"{self} keeps its files in {remembered}, not {wanted}: unset CNNREG_BLOBS")
        return wanted

    def _open_store(self, registry_id: str, blobs: str | None) -> BlobStore:
        if isinstance(self._backend, SQLite):
            return FolderStore(self._backend.folder / "blobs" / registry_id)
        if blobs is None:
            raise UsageError(
                f"{self} has no place for files yet: set CNNREG_BLOBS to s3://BUCKET or a shared folder"
            )
        if not blobs.startswith("s3://"):
            return FolderStore(Path(blobs, registry_id))
        from cnnreg.registry.s3 import S3Store

        return S3Store(f"{blobs}/{registry_id}")


def _normal_blobs(blobs: str) -> str:
    if "://" not in blobs:
        return str(Path(blobs).expanduser().absolute())
    if not blobs.startswith("s3://") or "@" in blobs or "?" in blobs:
        raise UsageError("CNNREG_BLOBS must be a folder or s3://BUCKET/PREFIX; keys go in the AWS_ variables")
    return blobs.rstrip("/")
