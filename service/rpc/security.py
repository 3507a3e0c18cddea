"""Who may call: TLS, client certificates and a bearer token, alike for every service on the port."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from cnnreg.service.rpc import metrics
from cnnreg.service.rpc.settings import Security

OPEN_METHODS = {
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    "/inference.GRPCInferenceService/ServerLive",
    "/inference.GRPCInferenceService/ServerReady",
}


def credentials(security: Security) -> grpc.ServerCredentials | None:
    if not (security.certificate and security.key):
        return None
    identity = (security.key.read_bytes(), security.certificate.read_bytes())
    client_ca = security.client_ca.read_bytes() if security.client_ca else None
    return grpc.ssl_server_credentials([identity], client_ca, require_client_auth=client_ca is not None)


class TokenGuard(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        scheme, _, token = (
            dict(handler_call_details.invocation_metadata).get("authorization", "").partition(" ")
        )
        proven = scheme.lower() == "bearer" and hmac.compare_digest(token.encode(), self._token)
        if proven or handler_call_details.method in OPEN_METHODS:
            return await continuation(handler_call_details)
        # As a stream, it is refused before its request is read.
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_requests: object, context: Any) -> Any:
    metrics.CALLS.labels("", "UNAUTHENTICATED").inc()
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED, "send the server's token as 'authorization: Bearer TOKEN'"
    )
