"""What happens around every HTTP call: access, its query, its report, and its answer or error as JSON."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal
from urllib.parse import parse_qsl

import msgspec
import numpy as np
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from cnnreg.errors import AccessError, CnnregError, UsageError, listing
from cnnreg.service.http.bodies import BodyReader
from cnnreg.service.http.connection import HttpConnection
from cnnreg.service.http.errors import error_response
from cnnreg.service.http.sites import SiteGuard
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.requests.reporting import REQUEST_ID, CallReport
from cnnreg.service.rpc.activity import Activity
from cnnreg.service.rpc.settings import Settings

_REQUEST_ID = REQUEST_ID.encode()
_JSON = msgspec.json.Encoder(enc_hook=np.ndarray.tolist)


@dataclass(frozen=True)
class Context:
    """What the calls of one front end share."""

    settings: Settings
    gateway: Gateway
    linked: asyncio.Event  # set once the first worker is ready
    activity: Callable[[], Awaitable[Activity]]
    sites: SiteGuard
    bodies: BodyReader


class Call:
    """One request, as its handler sees it."""

    __slots__ = ("_receive", "context", "gateway", "headers", "path", "query")

    def __init__(self, context: Context, scope: Scope, receive: Receive) -> None:
        self.context, self.gateway, self._receive = context, context.gateway, receive
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.path: dict[str, str] = scope["path_params"]
        self.query: Any = None

    def body(self) -> Awaitable[bytes]:
        return self.context.bodies.read(self.headers, self._receive)


@dataclass(frozen=True)
class Endpoint:
    """One method on one path. The OpenAPI description is made from these, and their handlers' docstrings."""

    method: Literal["GET", "POST"]
    path: str
    name: str  # in metrics and logs; gRPC's, where it has the same call
    handler: Callable[[Call], Awaitable[Any]]  # returns a response, or what to send as JSON
    answer: Any = None  # the type of that JSON
    query: type[msgspec.Struct] | None = None
    body: Any = None  # the type of its JSON, or `Images`
    # A "probe" is for anyone, by any host name. A "public" call needs no credentials, but is for this site.
    access: Literal["probe", "public", "credentials"] = "credentials"


class EndpointApp:
    """An endpoint as an ASGI application."""

    def __init__(self, endpoint: Endpoint, context: Context) -> None:
        self._endpoint, self._context = endpoint, context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        endpoint, call, connection = (
            self._endpoint,
            Call(self._context, scope, receive),
            HttpConnection.of(scope),
        )
        report = CallReport(endpoint.name, call.headers.get(_REQUEST_ID, b"").decode("latin-1"))
        connection.call = asyncio.current_task()
        try:
            await self._admit(call, connection)
            if endpoint.query:
                call.query = _parse_query(endpoint.query, scope["query_string"])
            answer = await endpoint.handler(call)
            response = answer if isinstance(answer, Response) else json_response(answer)
            report.end(None)
        except asyncio.CancelledError as error:  # the client has gone
            report.end(error)
            connection.transport.abort()
            return
        except Exception as error:
            _, message = report.end(error)
            response = error_response(error if isinstance(error, CnnregError) else CnnregError(message))
        finally:
            connection.call = None
        response.raw_headers.append((_REQUEST_ID, report.id.encode("latin-1")))
        await response(scope, receive, send)

    async def _admit(self, call: Call, connection: HttpConnection) -> None:
        context, access = self._context, self._endpoint.access
        if access != "probe":
            context.sites.check(call.headers)
        if access == "credentials":
            security = context.settings.security
            if security.client_ca and not connection.has_certificate:
                raise AccessError("this server takes only clients with a certificate from its authority")
            if security.token:
                security.authorize(call.headers.get(b"authorization", b"").decode("latin-1"))
            await context.linked.wait()  # so early callers wait for the models, rather than being refused


def json_response(value: object, status: int = 200) -> Response:
    return Response(_JSON.encode(value), status, media_type="application/json")


@lru_cache(256)
def _parse_query[Query: msgspec.Struct](kind: type[Query], text: bytes) -> Query:
    """An empty value is the default, and the values of a repeated name are joined by commas."""
    values: dict[str, str] = {}
    for name, value in parse_qsl(text.decode("latin-1")):
        if name not in kind.__struct_fields__:
            known = listing(kind.__struct_fields__)
            raise UsageError(f"this call has no option {name[:100]!r}; its options are {known}")
        values[name] = f"{values[name]},{value}" if name in values else value
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at `$.")
        name = name.rstrip("`")
        raise UsageError(f"{name}={values.get(name, '')[:100]} is not valid. {problem}") from error
