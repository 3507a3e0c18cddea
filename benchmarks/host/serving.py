"""The rows for `serve` and its client."""

import asyncio
import itertools
import time
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue

import numpy as np
import psutil
import uvloop

from benchmarks.host.measuring import (
    GPU,
    MODEL,
    REFERENCE_MICROSECONDS,
    TARGETS,
    TURN_SECONDS,
    at_most,
    cpu_seconds,
)
from benchmarks.load import grpc_caller
from cnnreg import Client, Registry
from cnnreg.addresses import Address
from cnnreg.service.inference.devices import usable_cores
from cnnreg.service.requests.access import Security
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.requests.operations import Classify
from cnnreg.service.rpc.process import WORKER, Child, Role, open_rendezvous
from cnnreg.service.rpc.settings import Settings
from tests.serving import Server


@contextmanager
def lone_worker(registry, model, device):
    """A worker's rendezvous and its process. Only a server's own front ends can reach that server's."""
    (inside, outside), events = open_rendezvous(), SimpleQueue()
    unused = Address.parse("127.0.0.1:0")
    settings = Settings(Registry(registry), (model,), unused, (device,), usable_cores(), 1, None, Security())
    with inside, outside:
        child = Child(Role(WORKER, [inside.fileno()], [device]), settings, events)
        try:
            if isinstance(error := events.get()[1], Exception):
                raise error
            yield outside, psutil.Process(child.process.pid)
        finally:
            child.end()


def on_a_gpu(registry, baseline):
    with (
        Server(registry, MODEL, device=GPU) as server,
        lone_worker(registry, MODEL, GPU) as lone,
    ):
        processes = [*server.children("worker"), *server.children("frontend")]
        for tta, (most, _) in TARGETS.items():
            worker, frontend = baseline.beside(server.address, MODEL, tta, baseline.files, processes)
            fed = baseline.scaled(partial(worker_microseconds, *lone, tta, baseline.files))
            at_most(f"`serve`, `{tta}`: the device's process at a GPU's rate of calls, µs", fed, most)
            at_most(f"`serve`, `{tta}`: the device's process at one front end's rate, µs", worker, most)
            at_most(
                f"`serve`, `{tta}`: the front end ÷ the empty handler", frontend / REFERENCE_MICROSECONDS, 1.4
            )


def worker_microseconds(*load):
    """For calls of one image from a front end without gRPC, which sends as many as several real ones."""
    return uvloop.run(_feed(*load))


async def _feed(rendezvous, worker, tta, files):
    gateway, linked, turns = Gateway(), asyncio.Event(), itertools.count()

    async def changed():
        linked.set()

    async def caller(end):
        while time.perf_counter() < end:
            await gateway.run(MODEL, Classify(tta), [files[next(turns) % len(files)]], None)

    link = asyncio.create_task(gateway.keep_linked(rendezvous, changed))
    await linked.wait()
    for duration in (1, TURN_SECONDS):
        first, before = next(turns), cpu_seconds(worker)[0]
        await asyncio.gather(*map(caller, [time.perf_counter() + duration] * 256))
    link.cancel()
    return 1e6 * (cpu_seconds(worker)[0] - before) / (next(turns) - first)


def on_a_cpu(registry, files, baseline):
    with Server(registry, "tiny") as server:
        used = baseline.beside(server.address, "tiny", "center", files, server.children())
    at_most("A CPU: the whole server ÷ the empty handler", used.sum() / REFERENCE_MICROSECONDS, 2.3)


def client(baseline):
    with grpc_caller(baseline.address, MODEL, "center") as stub, Client(baseline.address) as ours:
        calls, used = [stub, lambda file: ours.classify(MODEL, file)], np.zeros(2)
        for _, (place, call) in itertools.product(range(10), enumerate(calls)):
            start = time.process_time()
            list(map(call, baseline.files))
            used[place] += time.process_time() - start
    at_most("Our client ÷ a bare stub", used[1] / used[0], 1.4)
