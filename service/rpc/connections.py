"""Listening sockets, how long clients' connections last, and how a front end stops taking new ones."""

import os
import resource
import socket
from contextlib import suppress
from pathlib import Path

from cnnreg.addresses import Address
from cnnreg.errors import UnavailableError

# A connection then gets a GOAWAY. Its calls finish, and its client connects anew, perhaps to another replica.
MAX_AGE_SECONDS = 10
DRAIN_SECONDS = 25.0  # within the 30 that Kubernetes gives a pod
QUIET_SECONDS = 0.25  # without a new call, after which none is likely to be on its way
_FEW_FILES = 4096
_IDLE_SECONDS_WITH_FEW_FILES = 2


def bind(address: Address, option: str, *, shared: bool = False) -> socket.socket:
    """Listen on the address that `option` gave. Other processes may bind a `shared` one too."""
    try:
        family, *_, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        both = address.host == "::" and socket.has_dualstack_ipv6()  # as gRPC does
        return socket.create_server(place, family=family, reuse_port=shared, dualstack_ipv6=both)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UnavailableError(
            f"can't listen on {address} ({reason}); choose another with {option}"
        ) from error


def raise_file_limit() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def idle_seconds(usual: int) -> int:
    """How long to keep an idle connection. Where descriptors may run out, less than a health check waits."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _IDLE_SECONDS_WITH_FEW_FILES if 0 < files <= _FEW_FILES else usual


def connection_options() -> list[tuple[str, int]]:
    idle = idle_seconds(MAX_AGE_SECONDS)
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
