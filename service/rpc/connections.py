"""How long clients' connections last, and how a front end stops taking new ones."""

import os
import resource
import socket
from contextlib import suppress
from pathlib import Path

# A connection then gets a GOAWAY. Its calls finish, and its client connects anew, perhaps to another replica.
MAX_AGE_SECONDS = 10
_FEW_FILES = 4096
_IDLE_SECONDS_WITH_FEW_FILES = 2


def raise_file_limit() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def connection_options() -> list[tuple[str, int]]:
    """Where descriptors may run out, idle connections make way before a health check would time out."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    idle = _IDLE_SECONDS_WITH_FEW_FILES if 0 < files <= _FEW_FILES else MAX_AGE_SECONDS
    return [
        ("grpc.max_connection_age_ms", 1000 * MAX_AGE_SECONDS),
        ("grpc.max_connection_idle_ms", 1000 * idle),
        ("grpc.server_handshake_timeout_ms", 1000 * idle),
    ]


def stop_listening() -> None:
    """Close this process's listening sockets. gRPC can do so only by also cancelling calls on their way."""
    with suppress(OSError), socket.socket() as placeholder:
        for descriptor in [int(path.name) for path in Path("/dev/fd").iterdir()]:
            with suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy:
                if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    os.dup2(placeholder.fileno(), descriptor)  # gRPC still owns the number
