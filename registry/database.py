"""Transactions on the index, which the first write creates or migrates.

Readers see one snapshot. Writers take turns under one lock, so what a writer has read stays true
until it commits: version numbers, conditional moves and garbage collection all rest on that.
"""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, NullPool, create_engine, exc, inspect

from cnnreg.errors import ConflictError, NotFoundError, UnavailableError
from cnnreg.registry.backends import Backend
from cnnreg.registry.schema import FORMAT, FORMAT_TABLE, format_of, metadata

_READ_ONLY = re.compile("readonly database|read-only transaction|permission denied for")
_alembic_lock = threading.Lock()  # Alembic keeps its context in globals


class Database:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._seen = False  # from then on, a missing index is a fault rather than an empty registry

    def may_exist(self) -> bool:
        return self._seen or self.backend.may_exist()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Begin a read-only transaction. A registry that doesn't exist reads as empty, and isn't created.

        One of an older format is read as it is: it may be read-only, and older servers may still follow it.
        """
        if self.may_exist():
            with self._transaction(self.backend.begin_reading) as connection:
                if self._format(connection) is not None:
                    yield connection
                    return
        with create_engine("sqlite://", poolclass=NullPool).connect() as empty:
            metadata.create_all(empty)
            yield empty

    @contextmanager
    def writing(self, *, create: bool = False, urgent: bool = False) -> Iterator[Connection]:
        """Begin a transaction under the write lock.

        Only adding a version may `create` the registry: for any other write, its place is mistyped.


        An `urgent` write may use the reserve of disk space, so that it works on a full disk.
        """
        if not self.may_exist():
            if not create:
                raise NotFoundError(f"there is no registry at {self.backend}")
            self.backend.create()
        try:
            with self._transaction(self.backend.begin_writing) as connection:
                if urgent:
                    self.backend.release_reserve()
                if self._format(connection) != FORMAT:
                    _migrate(connection)
                yield connection
        finally:
            if self._seen:
                self.backend.keep_reserve()

    def migrate(self) -> int:
        """Bring the index to the present format, as any write would. Returns the format that it had."""
        with self.reading() as connection:
            found = format_of(connection)
        if not self._seen:
            raise NotFoundError(f"there is no registry at {self.backend}")
        if found != FORMAT:
            with self.writing():
                pass
        return found

    @contextmanager
    def _transaction(self, preamble: tuple[str, ...]) -> Iterator[Connection]:
        try:
            with self.backend.engine.begin() as connection:
                for statement in preamble:
                    connection.exec_driver_sql(statement)
                yield connection
        except (exc.DBAPIError, exc.TimeoutError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            if cause.startswith("must be owner"):
                raise ConflictError(
                    f"the registry {self.backend} has an older format, which only the owner of its tables "
                    "can migrate: run `cnnreg migrate` as that role"
                ) from None
            if preamble == self.backend.begin_writing and _READ_ONLY.search(cause):
                raise ConflictError(
                    f"the registry {self.backend} is read-only for you ({cause}): "
                    "get write access, or choose another with --registry"
                ) from None
            raise UnavailableError(f"can't use the registry {self.backend}: {cause}") from None

    def _format(self, connection: Connection) -> int | None:
        """Read in every transaction, as a newer release may migrate the index while this one runs."""
        if not self._seen and not inspect(connection).has_table(FORMAT_TABLE):
            return None
        found = int(connection.exec_driver_sql(f"SELECT version_num FROM {FORMAT_TABLE}").scalar_one())
        if found > FORMAT:
            raise ConflictError(
                f"the registry {self.backend} has format {found}, and this release reads up to {FORMAT}: "
                "upgrade cnnreg"
            )
        self._seen, connection.info["format"] = True, found
        return found


def _migrate(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "cnnreg.registry:migrations")
    with _alembic_lock:
        command.upgrade(config, "head")
    connection.info["format"] = FORMAT
