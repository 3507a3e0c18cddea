"""The rules of access in gRPC's terms, alike for every service on the port."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from cnnreg.errors import AccessError
from cnnreg.service.requests import metrics
from cnnreg.service.requests.access import Security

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
    def __init__(self, security: Security) -> None:
        self._security = security

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        try:
            if handler_call_details.method not in OPEN_METHODS:
                self._security.authorize(
                    dict(handler_call_details.invocation_metadata).get("authorization", "")
                )
        except AccessError as error:
            # As a stream, it is refused before its request is read.
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, error))
        return await continuation(handler_call_details)


async def _refuse(error: AccessError, _requests: object, context: Any) -> Any:
    metrics.CALLS.labels("", error.status).inc()
    await context.abort(grpc.StatusCode[error.status], str(error))
