"""What the console shows of the running server."""

import asyncio
from importlib.metadata import version

from msgspec import Struct

from cnnreg.records import Status
from cnnreg.service.http.endpoints import Call
from cnnreg.service.rpc.activity import Activity


class Server(Struct, kw_only=True):
    """What a caller must know in order to connect."""

    version: str
    grpc_port: int
    tls: bool
    token: bool
    client_certificates: bool
    references: tuple[str, ...]  # none: the whole registry


class Figures(Struct):
    status: Status
    activity: Activity


async def server(call: Call) -> Server:
    settings = call.context.settings
    return Server(
        version=version("cnnreg"),
        grpc_port=settings.listen.port,
        tls=bool(settings.security.certificate),
        token=bool(settings.security.token),
        client_certificates=bool(settings.security.client_ca),
        references=settings.references,
    )


async def figures(call: Call) -> Figures:
    return Figures(*await asyncio.gather(call.gateway.status(), call.context.activity()))
