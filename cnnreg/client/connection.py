"""What both clients share: channels, credentials, and when to try again."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import grpc
import tenacity

from cnnreg.addresses import DEFAULT_ADDRESS, Address
from cnnreg.errors import OverloadedError, UnavailableError, UsageError, error_from_status
from cnnreg.protos.classifier_pb2_grpc import ClassifierStub

# A server that has never answered is more likely mistyped than restarting.
FIRST_CONTACT_SECONDS = 2.0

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
        metadata = (("authorization", f"Bearer {token.strip()}"),) if token else ()
        self._call_options = {"timeout": timeout, "metadata": metadata}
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
        return getattr(next(self._stubs), method)(request, **self._call_options)

    def _retry_policy(self) -> dict[str, Any]:
        """Every call only reads, so any of them is safe to repeat."""

        def out_of_patience(state: tenacity.RetryCallState) -> bool:
            limit = self._patience if self._answered else min(self._patience, FIRST_CONTACT_SECONDS)
            return (state.seconds_since_start or 0) >= limit

        return {
            "retry": tenacity.retry_if_exception_type((UnavailableError, OverloadedError)),
            "wait": tenacity.wait_random_exponential(multiplier=0.05, max=1),
            "stop": out_of_patience,
            "reraise": True,
        }

    @contextmanager
    def _our_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            code, details = error.code(), error.details() or ""
            # A server that stops cancels the calls that it hasn't begun.
            if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                raise UnavailableError(f"the server at {self._address} is unavailable: {details}") from None
            self._answered = True
            raise error_from_status(code.name, details) from None
        self._answered = True
