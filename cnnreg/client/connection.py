"""What both clients share: channels, credentials, and when to try again."""

import itertools
import os
import random
import time
from pathlib import Path
from types import ModuleType
from typing import Any

import grpc

from cnnreg.addresses import DEFAULT_ADDRESS, Address
from cnnreg.errors import (
    ERROR_KIND_KEY,
    CnnregError,
    OverloadedError,
    UnavailableError,
    UsageError,
    error_from_status,
)
from cnnreg.protos.classifier_pb2_grpc import ClassifierStub

# A server that has never answered is more likely mistyped than restarting.
FIRST_CONTACT_SECONDS = 2.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0  # seconds, at most

File = str | os.PathLike[str]


class Connection:
    """`tls` defaults to on if a certificate is given, or if a token would otherwise cross the network bare.

    `timeout` limits each request. `patience` is how long to retry a server that is restarting or full.
    Calls take turns over `connections`, since a server spreads its load by connection.
    """

    _grpc: ModuleType

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        tls: bool | None = None,
        ca: File | None = None,
        certificate: File | None = None,
        key: File | None = None,
        timeout: float | None = None,
        patience: float = 60.0,
        connections: int = 4,
    ) -> None:
        self._address, self._patience, self._answered = Address.parse(address), patience, False
        self._timeout = timeout
        self._metadata = (("authorization", f"Bearer {token.strip()}"),) if token else None
        if (certificate is None) != (key is None):
            raise UsageError("a client certificate and its key go together")
        if tls is None:
            tls = bool(ca or certificate or (token and not self._address.is_loopback))
        files = (None if file is None else Path(file).read_bytes() for file in (ca, key, certificate))
        credentials = grpc.ssl_channel_credentials(*files) if tls else None
        self._channels = [self._open_channel(credentials) for _ in range(connections)]
        self._stubs = itertools.cycle([ClassifierStub(channel) for channel in self._channels])

    def _open_channel(self, credentials: grpc.ChannelCredentials | None) -> Any:
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.use_local_subchannel_pool", 1),  # or equal channels would share one connection
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.keepalive_time_ms", 30_000),  # or a host that vanishes would hang its calls
            ("grpc.enable_http_proxy", int(not self._address.is_loopback)),
        ]
        if credentials:
            return self._grpc.secure_channel(str(self._address), credentials, options)
        return self._grpc.insecure_channel(str(self._address), options)

    def _start(self, method: str, request: object) -> Any:
        return getattr(next(self._stubs), method)(request, timeout=self._timeout, metadata=self._metadata)

    def _pause_before_retry(self, failure: grpc.RpcError, started: float, failed: float) -> float:
        """How long to wait before repeating a call, given when it began and first failed, or else raise.

        Every call only reads, so any of them is safe to repeat. A long wait in a queue uses no patience.
        """
        error = self._our_error(failure)
        elapsed = time.monotonic() - (failed if self._answered else started)
        limit = self._patience if self._answered else min(self._patience, FIRST_CONTACT_SECONDS)
        if elapsed >= limit or not isinstance(error, UnavailableError | OverloadedError):
            raise error from None
        return random.uniform(0, min(_FIRST_PAUSE + 2 * elapsed, _LONGEST_PAUSE))  # doubles, on average

    def _our_error(self, failure: grpc.RpcError) -> CnnregError:
        code, details = failure.code(), failure.details() or ""
        trailers: Any = failure.trailing_metadata() or ()  # pairs, whatever gRPC's stubs say
        kind = next((value for key, value in trailers if key == ERROR_KIND_KEY), None)
        # A server that stops cancels the calls that it hasn't begun.
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            self._answered |= kind is not None  # our server said so itself, so the address is right
            return UnavailableError(f"the server at {self._address} is unavailable: {details}")
        self._answered = True
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return CnnregError(
                f"the server at {self._address} lacks this call ({details}); upgrade its cnnreg"
            )
        return error_from_status(code.name, details, kind)
