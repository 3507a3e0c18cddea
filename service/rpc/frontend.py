"""A process that serves gRPC and HTTP, and hands the work to workers."""

import asyncio
import socket
from collections.abc import Sequence
from typing import cast

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc

from cnnreg.errors import UnavailableError
from cnnreg.limits import MAX_REQUEST_BYTES
from cnnreg.protos import classifier_pb2, open_inference_pb2
from cnnreg.service.http.app import make_app
from cnnreg.service.http.server import HttpServer
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.rpc import api, open_inference, security
from cnnreg.service.rpc.connections import (
    DRAIN_SECONDS,
    MAX_AGE_SECONDS,
    QUIET_SECONDS,
    connection_options,
    stop_listening,
)
from cnnreg.service.rpc.control import Started, SupervisorLine
from cnnreg.service.rpc.memory import keep_freed_memory
from cnnreg.service.rpc.receiving import Receiver
from cnnreg.service.rpc.settings import Settings

SERVICES = (api, open_inference)
# Room for a request's other fields beside the largest load of images.
_ENVELOPE_BYTES = 2**16


async def run_frontend(settings: Settings, line: SupervisorLine, *descriptors: int) -> None:
    """Link to the workers, serve until the supervisor says stop, and then drain."""
    keep_freed_memory()
    gateway, status, linked = Gateway(settings.frontends), health.aio.HealthServicer(), asyncio.Event()
    names = [service.NAME for service in SERVICES]

    async def update_health() -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *names):
            await status.set(name, states.SERVING if gateway.ready else states.NOT_SERVING)
        linked.set()

    server = _bind(settings)
    receiver = Receiver(server, gateway)
    services = cast(grpc.aio.Server, receiver)
    for service in SERVICES:
        service.add_to(services, gateway)
    health_pb2_grpc.add_HealthServicer_to_server(status, services)
    _add_reflection(services, names)
    http = settings.http and HttpServer(
        make_app(settings.http, settings, gateway, linked, line), settings.http.address, settings
    )

    workers = [socket.socket(fileno=descriptor) for descriptor in descriptors]
    line.on_unlink = lambda place: gateway.unlink(workers[place])
    links = [asyncio.create_task(gateway.keep_linked(each, update_health)) for each in workers]
    stopping = asyncio.create_task(line.stop.wait())
    # Callers that come early wait in the port's backlog, rather than being refused.
    events = [asyncio.create_task(linked.wait()), stopping, *links]
    for event in (await asyncio.wait(events, return_when=asyncio.FIRST_COMPLETED))[0]:
        event.result()  # a link ends only by an error
    await server.start()
    line.send(Started(""))
    await stopping

    gateway.draining = True
    await update_health()
    async with asyncio.TaskGroup() as draining:
        if http:
            http.stop_listening()  # first, as gRPC's way closes every listening socket from under its owner
            draining.create_task(http.drain())
        draining.create_task(_drain(server, receiver, gateway))
    for link in links:
        link.cancel()


def _bind(settings: Settings) -> grpc.aio.Server:
    server = grpc.aio.server(
        interceptors=[security.TokenGuard(settings.security)] if settings.security.token else [],
        options=[
            ("grpc.max_receive_message_length", MAX_REQUEST_BYTES + _ENVELOPE_BYTES),
            ("grpc.http2.min_ping_interval_without_data_ms", 10_000),  # lets clients use keepalive
            ("grpc.so_reuseport", int(settings.frontends > 1)),
            *connection_options(),
        ],
    )
    try:
        if credentials := security.credentials(settings.security):
            server.add_secure_port(str(settings.listen), credentials)
        else:
            server.add_insecure_port(str(settings.listen))
    except RuntimeError as error:
        raise UnavailableError(f"can't listen on {settings.listen}; choose another with --listen") from error
    return server


def _add_reflection(server: grpc.aio.Server, names: Sequence[str]) -> None:
    """Serve reflection from a pool of its own, where Open Inference can go by its public name."""
    pool = DescriptorPool()
    for module in (classifier_pb2, open_inference_pb2, health_pb2, reflection_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    pool.Add(open_inference.public_file())
    servicer = reflection.aio.ReflectionServicer([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], pool)
    reflection_pb2_grpc.add_ServerReflectionServicer_to_server(servicer, server)


async def _drain(server: grpc.aio.Server, receiver: Receiver, gateway: Gateway) -> None:
    """Send clients elsewhere, and fail none of their unary calls.

    `stop` sends a GOAWAY, but cancels any call that crosses it. So it waits for a pause in the calls,
    which comes at the latest when the last connection has had the GOAWAY that its age brings.
    """
    now = asyncio.get_running_loop().time
    started, begun = now(), -1
    stop_listening()
    while begun != receiver.begun and now() < started + 1.2 * MAX_AGE_SECONDS:  # gRPC varies ages by a tenth
        begun = receiver.begun
        await asyncio.sleep(QUIET_SECONDS)
    receiver.closing = True
    stopping = asyncio.create_task(server.stop(DRAIN_SECONDS))
    while (receiver.unanswered or gateway.requests) and now() < started + DRAIN_SECONDS:
        await asyncio.sleep(0.02)
    await server.stop(grace=1)  # for the last responses; idle streams would never end by themselves
    await stopping
