"""A pytest plugin: real PostgreSQL and S3 servers on loopback, from tests/integration/install.sh."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.serving import eventually

TOOLS = Path(__file__).parent.parent / ".tools" / "bin"


def program(name):
    found = shutil.which(name, path=os.pathsep.join([str(TOOLS), os.environ["PATH"]]))
    if found is None:
        pytest.fail(f"{name} is not installed: run tests/integration/install.sh")
    return found


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [taken.getsockname()[1] for taken in sockets]


def _unique(prefix):
    return prefix + secrets.token_hex(6)


class Server:
    """A process that tests may `stop` and `start` again. `probe` raises until it is ready."""

    stop_signal = signal.SIGKILL

    def __init__(self, folder, command, **settings):
        self._log, self._command, self._settings = folder / "log", command, {"cwd": folder, **settings}

    def start(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, **self._settings)
        deadline = time.monotonic() + 90
        while True:
            try:
                return self.probe()
            except Exception as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"{self._command[0]} did not start: {error}\n{self._log.read_text()[-3000:]}")
                time.sleep(0.1)

    def stop(self):
        self._process.send_signal(self.stop_signal)
        self._process.wait()

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()


class PostgresServer(Server):
    stop_signal = signal.SIGINT  # PostgreSQL's fast shutdown

    def __init__(self, folder):
        (self.port,) = free_ports(1)
        self.password = _unique("password")
        (folder / "password").write_text(self.password)
        user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if user:
            shutil.chown(folder, user)
            shutil.chown(folder / "password", user)
        initdb = Path(program("initdb")).resolve()
        options = ["--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "--locale=C", "--no-sync"]
        subprocess.run([initdb, "-D", "data", "-U", "tester", *options], cwd=folder, user=user, check=True)
        options = ["-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        super().__init__(folder, [initdb.with_name("postgres"), "-D", "data", *options], user=user)

    def url(self, database="postgres"):
        return f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/{database}"

    def execute(self, statement):
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(statement)

    def probe(self):
        self.execute("SELECT 1")

    def new_database(self):
        """The URL of an empty database."""
        name = _unique("test_")
        self.execute(f"CREATE DATABASE {name}")
        return self.url(name)


class S3Server(Server):
    """SeaweedFS. `environment` holds the variables that lead a client here and nowhere else."""

    def __init__(self, folder):
        parts = [
            f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        ports = dict(zip(parts, free_ports(len(parts)), strict=True))
        self._ports = ports.values()
        self.endpoint = f"http://127.0.0.1:{ports['-s3.port']}"
        self.key, self.secret = _unique("key"), _unique("secret")
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_SESSION_TOKEN": "",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        credentials = [{"accessKey": self.key, "secretKey": self.secret}]
        identity = {
            "name": "tester",
            "credentials": credentials,
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [
            program("weed"),
            "server",
            f"-dir={folder}",
            "-ip=127.0.0.1",
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=256",
            "-volume.max=1000",
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            f"-s3.localSocket={folder}/s3.sock",
            f"-filer.localSocket={folder}/filer.sock",
            *(f"{flag}={port}" for flag, port in ports.items()),
        ]
        super().__init__(folder, command, env={"PATH": os.environ["PATH"], "HOME": str(folder)})

    def filesystem(self):
        import s3fs

        return s3fs.S3FileSystem(
            endpoint_url=self.endpoint,
            key=self.key,
            secret=self.secret,
            use_listings_cache=False,
            config_kwargs={"retries": {"total_max_attempts": 1}},
        )

    def probe(self):
        # No write: in its first 15 seconds, SeaweedFS makes room for one bucket only.
        self.filesystem().ls("")

    def stop(self):
        super().stop()
        for port in self._ports:  # it has no option to put these elsewhere
            for leftover in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                leftover.unlink(missing_ok=True)

    def new_bucket(self):
        """The `s3://` URL of an empty bucket that takes objects: SeaweedFS answers before it has room."""
        name, files = _unique("test-"), self.filesystem()
        files.mkdir(name)
        probes = {f"{name}/probe{number}": bytes(4096) for number in range(16)}

        def takes_objects():
            with suppress(OSError):
                return files.pipe(probes)

        eventually(takes_objects, 120)
        files.rm(list(probes))
        return f"s3://{name}"


@contextmanager
def _running(kind):
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="cnnreg-server-") as folder:
        server = kind(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def postgres_server():
    with _running(PostgresServer) as server:
        yield server


@pytest.fixture(scope="session")
def s3_server():
    """Also sets the server's `environment`, for this process and its children."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with _running(S3Server) as server:
            for variable, value in server.environment.items():
                patch.setenv(variable, value)
            yield server
