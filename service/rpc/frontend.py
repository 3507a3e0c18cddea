"""A process that speaks gRPC, and hands the work to workers."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from cnnreg.errors import UnavailableError
from cnnreg.limits import MAX_REQUEST_BYTES
from cnnreg.protos import classifier_pb2, open_inference_pb2
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.rpc import api, open_inference, security
from cnnreg.service.rpc.settings import Settings

SERVICES = (api, open_inference)
DRAIN_SECONDS = 25.0
# Room for a request's other fields beside the largest load of images.
_ENVELOPE_BYTES = 2**16


async def run_frontend(
    settings: Settings, sockets: Sequence[Path], *, stop: asyncio.Event, ready: Callable[[str], None]
) -> None:
    gateway, status, linked = Gateway(settings.frontends), health.aio.HealthServicer(), asyncio.Event()
    names = [service.NAME for service in SERVICES]

    async def update_health() -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *names):
            await status.set(name, states.SERVING if gateway.ready else states.NOT_SERVING)
        linked.set()

    server = _bind(settings)
    for service in SERVICES:
        service.add_to(server, gateway)
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    _add_reflection(server, names)

    links = [asyncio.create_task(gateway.keep_linked(socket, update_health)) for socket in sockets]
    stopping = asyncio.create_task(stop.wait())
    # Callers that come early wait in the port's backlog, rather than being refused.
    await asyncio.wait([asyncio.create_task(linked.wait()), stopping], return_when=asyncio.FIRST_COMPLETED)
    await server.start()
    ready("")
    await stopping

    gateway.draining = True
    await update_health()
    await _drain(gateway)
    await server.stop(grace=1)  # for the last responses; idle streams would never end by themselves
    for link in links:
        link.cancel()


def _bind(settings: Settings) -> grpc.aio.Server:
    server = grpc.aio.server(
        interceptors=[security.TokenGuard(settings.security)] if settings.security.token else [],
        options=[
            ("grpc.max_receive_message_length", MAX_REQUEST_BYTES + _ENVELOPE_BYTES),
            ("grpc.http2.min_ping_interval_without_data_ms", 10_000),  # lets clients use keepalive
            ("grpc.so_reuseport", int(settings.frontends > 1)),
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
    """From a pool of its own, where Open Inference can go by its public name."""
    pool = DescriptorPool()
    for module in (classifier_pb2, open_inference_pb2, health_pb2, reflection_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    pool.Add(open_inference.public_file())
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server, pool)


async def _drain(gateway: Gateway) -> None:
    loop = asyncio.get_running_loop()
    give_up = loop.time() + DRAIN_SECONDS
    while gateway.requests and loop.time() < give_up:
        await asyncio.sleep(0.02)
