"""Runs uvicorn on a front end's event loop, beside gRPC."""

import asyncio
import ssl
import time
from contextlib import AbstractContextManager, nullcontext

import uvicorn
from starlette.types import ASGIApp

from cnnreg.addresses import Address
from cnnreg.service.http.connection import IDLE_SECONDS, HttpConnection
from cnnreg.service.requests.access import Security
from cnnreg.service.rpc.connections import DRAIN_SECONDS, MAX_AGE_SECONDS, QUIET_SECONDS, bind, idle_seconds
from cnnreg.service.rpc.settings import Settings

_TICKS_A_SECOND = 10  # uvicorn's


class HttpServer(uvicorn.Server):
    """Serves from the moment that it is made, until `drain`."""

    def __init__(self, app: ASGIApp, address: Address, settings: Settings) -> None:
        tls = _tls_context(settings.security)
        config = uvicorn.Config(
            app,
            http=HttpConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_connection_max_age=MAX_AGE_SECONDS,
            timeout_keep_alive=idle_seconds(IDLE_SECONDS),
            timeout_graceful_shutdown=int(DRAIN_SECONDS),
            ssl_context_factory=(lambda *_: tls) if tls else None,
        )
        super().__init__(config)
        self.servers = []
        listener = bind(address, "--http", shared=settings.frontends > 1)
        self._serving = asyncio.create_task(self.serve([listener]))

    def stop_listening(self) -> None:
        """Take no new connection, and close each open one after its next answer."""
        for server in self.servers:
            server.close()
        self.server_state.lame_duck = True
        for connection in self.server_state.connections:
            connection.retire(within=0)

    async def drain(self) -> None:
        """Finish the calls under way. A busy client's next call may be on its way, so wait for that too."""
        await asyncio.sleep(QUIET_SECONDS)
        self.should_exit = True
        await self._serving

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Signals are the supervisor's."""
        return nullcontext()

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_A_SECOND == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                assert isinstance(connection, HttpConnection)
                connection.close_if_idle(now)
        return await super().on_tick(counter)


def _tls_context(security: Security) -> ssl.SSLContext | None:
    """Make a context that lets Kubernetes' probes in without a certificate. Other calls check for one."""
    if not security.certificate:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(security.certificate, security.key)
    if security.client_ca:
        context.load_verify_locations(security.client_ca)
        context.verify_mode = ssl.CERT_OPTIONAL
    return context
