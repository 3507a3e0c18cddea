"""From what users give as `--registry` to a database: all that differs between SQLite and PostgreSQL."""

import random
import re
import sqlite3
import tempfile
from contextlib import suppress
from pathlib import Path

from sqlalchemy import URL, Connection, NullPool, create_engine, exc, make_url

from cnnreg.errors import UnavailableError, UsageError

INDEX_FILE = "cnnreg.db"
LOCK_SECONDS = 60  # that a writer waits for its turn; gc may hold the lock while it deletes files
CONNECT_SECONDS = 5  # libpq itself would wait for minutes on a host that doesn't answer
RESERVE_BYTES = 2 * 2**20  # the journal of a change to 500 pages


class SQLite:
    """Keeps the rollback journal: unlike WAL, it lets readers work without write access."""

    begin_reading = ("BEGIN",)
    begin_writing = ("PRAGMA foreign_keys = ON", "BEGIN IMMEDIATE")

    def __init__(self, file: Path) -> None:
        self.file = file.expanduser().absolute()
        self.folder = self.file.parent
        self._reserve = self.file.with_name(f"{self.file.name}-reserve")
        self.url = URL.create("sqlite", database=str(self.file))
        if self.folder.is_file():
            raise UsageError(f"the registry {self} is a file: give a folder or a database URL")
        self.engine = create_engine("sqlite://", creator=self._connect, poolclass=NullPool)

    def __str__(self) -> str:
        return str(self.folder if self.file.name == INDEX_FILE else self.file)

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self.file.as_uri()}?mode=rw"
        return sqlite3.connect(uri, uri=True, timeout=LOCK_SECONDS, isolation_level=None)

    def identity(self, connection: Connection) -> str:
        """Identify this index. Only a copy under another name in the same folder shares its files."""
        return self.file.name

    def may_exist(self) -> bool:
        return self.file.exists()

    def create(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # Not touch(): closing a file drops the locks that other threads hold on it.
            sqlite3.connect(self.file).close()
        except (OSError, sqlite3.Error) as error:
            raise self._cannot_create(error) from None

    def release_reserve(self) -> None:
        """Free the space that was set aside: every write needs some for its journal."""
        with suppress(OSError):
            self._reserve.unlink()

    def keep_reserve(self) -> None:
        """Set space aside for when the disk is full, or as much as there is."""
        with suppress(OSError), self._reserve.open("ab", buffering=0) as file:
            # Random, as a file system may compress zeros away.
            file.write(random.randbytes(max(0, RESERVE_BYTES - file.tell())))

    def check_creatable(self) -> None:
        """Raise if the registry's folder couldn't be made. Leaves nothing behind."""
        try:
            tempfile.TemporaryFile(dir=next(filter(Path.exists, self.file.parents))).close()
        except OSError as error:
            raise self._cannot_create(error.strerror) from None

    def _cannot_create(self, cause: object) -> UnavailableError:
        return UnavailableError(
            f"can't create the registry {self}: {cause}; choose another folder with --registry"
        )


class PostgreSQL:
    begin_reading = (
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
        f"SET LOCAL lock_timeout = '{CONNECT_SECONDS}s'",
    )
    begin_writing = (
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",  # to see what the lock's last holder wrote
        f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s'",
        f"SELECT pg_advisory_xact_lock({int.from_bytes(b'cnnreg')})",
    )

    def __init__(self, url: URL) -> None:
        self._shown = URL.create("postgresql", url.username, None, url.host, url.port, url.database)
        timeouts = {
            "connect_timeout": str(CONNECT_SECONDS),
            "keepalives_idle": str(CONNECT_SECONDS),
            "keepalives_interval": "1",
            "tcp_user_timeout": str(2000 * CONNECT_SECONDS),
        }
        self.url = url.set(drivername="postgresql+psycopg", query={**timeouts, **url.query})
        unprepared = {"prepare_threshold": None}  # behind PgBouncer, each transaction may get another session
        try:
            self.engine = create_engine(
                self.url,
                pool_pre_ping=True,
                pool_timeout=LOCK_SECONDS,
                connect_args=unprepared,
            )
        except ImportError:
            raise UsageError("a PostgreSQL registry needs a driver: pip install 'cnnreg[postgres]'") from None
        except exc.ArgumentError:
            raise UsageError(f"the URL of the registry {self} has a bad host or port after its ?") from None

    def __str__(self) -> str:
        return str(self._shown)

    def identity(self, connection: Connection) -> str:
        """Identify the database: the same after a clean restart, but not in a restored dump or a clone.

        A clone has the same identifiers, but starts by recovery, which resets the server's statistics.
        So does a crash or a failover: nothing in the database tells those from a clone.
        """
        query = (
            "SELECT concat_ws('/', system_identifier, oid, floor(extract(epoch FROM stats_reset) * 1000)) "
            "FROM pg_control_system(), pg_database, pg_stat_archiver WHERE datname = current_database()"
        )
        return str(connection.exec_driver_sql(query).scalar_one())

    def may_exist(self) -> bool:
        return True

    def create(self) -> None:
        """Do nothing: the database is its administrator's to create."""

    def release_reserve(self) -> None:
        """Do nothing: the server's disk is its administrator's too."""

    def keep_reserve(self) -> None: ...


Backend = SQLite | PostgreSQL


def backend_at(location: str | Path) -> Backend:
    """Choose SQLite for a folder, or PostgreSQL for a URL."""
    # A mistyped URL must not become a folder with a password in its name.
    if not re.search(r"://|^\W*postgres(ql)?(\+\w+)?:|:[^/]*@|\bpassword\s*=", str(location), re.IGNORECASE):
        return SQLite(Path(location, INDEX_FILE))
    url = _parse(str(location).strip())
    if url.get_backend_name() in ("postgresql", "postgres"):
        return PostgreSQL(url)
    if url.get_backend_name() == "sqlite" and url.database and not url.host:
        return SQLite(Path(url.database))
    raise UsageError(
        f"{url.drivername}:// can't hold a registry: give a folder, or a postgresql:// URL "
        "with CNNREG_BLOBS=s3://BUCKET for the files"
    )


def _parse(text: str) -> URL:
    """No message here quotes the URL: where it is malformed, any part may be the password."""
    try:
        url = make_url(text)
    except exc.ArgumentError, ValueError:
        url = None
    if url is None or (url.password is not None and text.count("@") > 1 + (url.username or "").count("@")):
        raise UsageError(
            "the registry's URL is malformed: write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
            "with any other @ as %40"
        )
    return url
