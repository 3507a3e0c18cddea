"""Scoring on Ray Data. The driver lists and keeps the ledger; actors read images and write parts."""

import dataclasses
import logging
import pickle
import re
import socket
import threading
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import ray
import ray.data
from platformdirs import user_cache_path
from ray.exceptions import RayError
from ray.util.queue import Queue

from cnnreg.errors import CnnregError, UnavailableError, UsageError
from cnnreg.images.crashes import recording_crashes
from cnnreg.service.batch.ledger import Part
from cnnreg.service.batch.scorer import Scorer, WorkerConfig
from cnnreg.service.batch.units import Unit
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine
from cnnreg.storage import describe, store_for

_UNITS_PER_ACTOR = 2  # one is read while the other's last images run
_MOST_CORES_PER_ACTOR = 16  # on CPUs; a larger node gets several actors, each with its own interpreter
_CONNECT_SECONDS = 10  # enough for a lost packet or two
_MOST_ATTEMPTS = 20  # at a unit whose actor dies. Each fatal image in it takes two

Batch = dict[str, Any]


def score_on_ray(
    config: WorkerConfig, units: Iterable[Unit], address: str, device: str, shared: list[str]
) -> Generator[Part]:
    """Score the units on a Ray cluster, and yield each part once it is stored.

    Workers must see the `shared` files and folders at the same paths as the driver.
    """
    if address.startswith("ray://"):
        raise UsageError(
            "Ray Data doesn't work through ray://; run on a node of the cluster, with --ray auto"
        )
    if address != "auto":
        _check_listening(address)
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UnavailableError(f"can't join the Ray cluster at {address}: {describe(error)}") from None
    try:
        _configure()
        actors, resources = _actors(device)
        graphs = ray.put({digest: path.read_bytes() for digest, path in config.graphs.items()})
        faults: list[Exception] = []
        attempts = ray.remote(_Attempts).options(**_on_driver()).remote()
        scored = _dataset(units, faults, attempts).map_batches(
            _Actor,
            fn_constructor_args=(config, [graphs], resources, shared),
            fn_args=(attempts,),
            batch_size=None,
            compute=ray.data.ActorPoolStrategy(
                size=actors,  # fixed, or Ray would drop engines whenever the listing pauses
                max_tasks_in_flight_per_actor=_UNITS_PER_ACTOR,
                max_concurrent_calls_per_actor=_UNITS_PER_ACTOR,
                enable_true_multi_threading=True,
            ),
            **resources,
        )
        for batch in scored.iter_batches(batch_size=None, prefetch_batches=0):
            for result in map(pickle.loads, batch["result"]):
                if isinstance(result, CnnregError):
                    raise result
                yield from result
        if faults:
            raise faults[0]
    except RayError as error:
        raise UnavailableError(f"Ray failed: {str(error).strip().splitlines()[-1]}") from error
    finally:
        ray.shutdown()


def _check_listening(address: str) -> None:
    """Ray itself tries for a long time, and then blames authentication."""
    found = re.fullmatch(r"\[?([\w.:-]+)\]?:(\d{1,5})", address)
    if not found or int(found[2]) > 65535:
        raise UsageError("--ray takes auto, or the HOST:PORT of the cluster's head, such as head:6379")
    try:
        socket.create_connection((found[1], int(found[2])), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise UnavailableError(
            f"no Ray cluster answers at {address}: {describe(error)}; check the address, or start the cluster"
        ) from None


def _configure() -> None:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = 1  # each unit is a block, and moves on at once


def _actors(device: str) -> tuple[int, dict[str, int]]:
    """Work out how many actors fit, and what each takes: a GPU, or else the cores of the smallest node."""
    if device not in ("auto", "cpu", "cuda"):
        raise UsageError("with --ray, --device is auto, cpu or cuda: Ray hands out the GPUs")
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    with_gpus = [node for node in nodes if node.get("GPU") and device != "cpu"]
    if with_gpus:
        cores = int(min(node["CPU"] // node["GPU"] for node in with_gpus))
        return int(sum(node["GPU"] for node in with_gpus)), {"num_gpus": 1, "num_cpus": cores}
    if device == "cuda" or not nodes:
        raise UnavailableError(f"the Ray cluster has no {'GPUs' if nodes else 'CPUs'}; add workers to it")
    cores = int(min(_MOST_CORES_PER_ACTOR, *(node["CPU"] for node in nodes)))
    return int(sum(node["CPU"] // cores for node in nodes)), {"num_cpus": cores}


def _on_driver() -> dict[str, Any]:
    """Return the options that keep work on the driver's node, where no lost worker takes it along."""
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}


def _dataset(units: Iterable[Unit], faults: list[Exception], attempts: Any) -> Any:
    """Stream the units as they are listed. Ray Data takes no iterator, so a task draws them from a queue."""
    listed = Queue(maxsize=16, actor_options=_on_driver())

    def offer() -> None:
        try:
            for unit in units:
                if not ray.is_initialized():  # the job has stopped, and a call would start a new cluster
                    return
                listed.put(pickle.dumps(unit))
        except Exception as error:
            faults.append(error)
        if ray.is_initialized():
            listed.put(None)

    def draw(_: Batch) -> Iterator[Batch]:
        # Run again, it would lack the units that it had drawn, and might wait for ever for the last.
        if ray.get(attempts.count.remote("listing")) > 1:
            raise UnavailableError("the task that hands out the work died")
        # Numbered, since equal runs of a list have equal keys.
        return ({"number": [number], "unit": [unit]} for number, unit in enumerate(iter(listed.get, None)))

    threading.Thread(target=offer, name="listing", daemon=True).start()
    return ray.data.from_items([0]).map_batches(draw, batch_size=None, **_on_driver())


class _Attempts:
    """Counts how often each piece of work has begun. Ray Data retries for ever, and has no setting for it."""

    def __init__(self) -> None:
        self._begun = Counter[int | str]()

    def count(self, work: int | str) -> int:
        self._begun[work] += 1
        return self._begun[work]


class _Actor:
    """One engine. Its errors travel as results, so that they reach the user as they were raised."""

    def __init__(self, config: WorkerConfig, graphs: list[Any], resources: dict[str, int], shared: list[str]):
        # Ray kills actors without warning, so temporary files would pile up.
        paths = {digest: user_cache_path("cnnreg") / "ray" / digest for digest in config.graphs}
        device = "cuda:0" if "num_gpus" in resources else "cpu"
        self._scorer: Scorer | CnnregError
        self._lasting = ExitStack()
        try:
            _check_shared(shared)
            for digest, content in ray.get(graphs[0]).items():
                store_for("/").write(str(paths[digest]), content)
            self._lasting.enter_context(recording_crashes(config.crash_folder))
            engine = Engine(open_backend(device, resources["num_cpus"]))
            self._scorer = Scorer.beside(engine, dataclasses.replace(config, graphs=paths))
        except CnnregError as error:
            self._scorer = error

    def __call__(self, batch: Batch, attempts: Any) -> Batch:
        try:
            if isinstance(self._scorer, CnnregError):
                raise self._scorer
            if ray.get(attempts.count.remote(int(batch["number"][0]))) > _MOST_ATTEMPTS:
                raise UnavailableError(f"workers died {_MOST_ATTEMPTS} times on one unit; see Ray's log")
            return {"result": [pickle.dumps(list(self._scorer.score(map(pickle.loads, batch["unit"]))))]}
        except CnnregError as error:
            return {"result": [pickle.dumps(error)]}


def _check_shared(paths: list[str]) -> None:
    for path in paths:
        if not (store_for(path).stat(path) or store_for(path).is_folder(path)):
            raise UnavailableError(f"a Ray worker can't see {path}; use S3, or a volume that all nodes mount")
