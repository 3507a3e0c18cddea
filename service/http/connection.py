"""One client's connection: uvicorn's, with the limits and the cancellation that ASGI leaves out."""

import asyncio
import time
from typing import Any

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cnnreg.service.rpc.connections import idle_seconds

MAX_HEADER_BYTES = 64 * 2**10
FIRST_REQUEST_SECONDS = 10  # for a new connection to send its headers
IDLE_SECONDS = 75  # longer than load balancers' usual 60, so that they are the ones to close
_TLS_CLOSE_SECONDS = 2  # for a last answer to leave; an idle client never confirms the end of TLS


class HttpConnection(HttpToolsProtocol):
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.app_state = {"connection": self}
        self.has_certificate = False  # one that the handshake has verified
        self.call: asyncio.Task[Any] | None = None  # cancelled if the client goes
        self._header_bytes = 0
        self._close_at = time.monotonic() + idle_seconds(FIRST_REQUEST_SECONDS)

    @staticmethod
    def of(scope: Scope) -> HttpConnection:
        connection: HttpConnection = scope["state"]["connection"]
        return connection

    def close_if_idle(self, now: float) -> None:
        """Drop a client that sends no request, never finishes its headers, or doesn't read its answer."""
        if not self.call and now > self._close_at:
            self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.has_certificate = bool(transport.get_extra_info("peercert"))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.call:
            self.call.cancel()

    def data_received(self, data: bytes | memoryview) -> None:
        if self.transport.is_closing():
            return
        self._unset_keepalive_if_required()
        self._header_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.send_400_response("This is not an HTTP/1.1 request.")
        else:
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response("The request's headers are too large.")

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._header_bytes, self._close_at = 0, time.monotonic() + IDLE_SECONDS
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            if not self.pipeline:
                self.flow.resume_reading()  # or we wouldn't notice that the client has gone

    def on_response_complete(self) -> None:
        self._close_at = time.monotonic() + IDLE_SECONDS
        super().on_response_complete()

    def shutdown(self) -> None:
        super().shutdown()
        if self.scheme == "https" and self.transport.is_closing():
            self.loop.call_later(_TLS_CLOSE_SECONDS, self.transport.abort)

    def _decline_upgrade(self, rest: bytes | memoryview) -> None:
        """Parse the request again without its `Upgrade`, which makes the parser skip the body.

        Java's client and `curl --http2` offer HTTP/2 in this way.
        """
        method, headers = self.parser.get_method(), [each for each in self.headers if each[0] != b"upgrade"]
        if method == b"CONNECT":
            self.send_400_response("This server is not a proxy.")
            return
        lines = [b"%s %s HTTP/1.1" % (method, self.url), *map(b": ".join, headers), b"", rest]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join(lines))
