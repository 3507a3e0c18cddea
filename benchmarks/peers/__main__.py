"""`python -m benchmarks.peers`: images a second from JPEG bytes to the top five, with eight callers."""

import signal
import statistics
import time
from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import click
import numpy as np
import psutil

from benchmarks import common
from benchmarks.load import WARM_UP_SECONDS, closed_loop, grpc_caller
from benchmarks.peers.hosting import PEERS, running
from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service.inference.devices import usable_cores
from cnnreg.service.inference.sessions import CPU_PROVIDER, open_session
from tests.serving import Server
from tests.support import cnnreg

CALLERS = 8
# Model, the peers' protocol, and whether the files are a camera's.
CASES = {
    "center": ("resnet50", "center", False),
    "ten-crop": ("resnet50", "ten-crop", False),
    "INT8 center": ("resnet50-int8", "center", False),
    "12 megapixels": ("resnet18", "center", True),
}
# Ours, the peers' case that it is set against, and the least ratio.
TARGETS = [
    ("center", "center", 1.1),
    ("ten-crop", "ten-crop", 1.1),
    ("adaptive", "ten-crop", 4),
    ("INT8 center", "center", 3),
    ("INT8 center", "INT8 center", 1.3),
    ("12 megapixels", "12 megapixels", 2.3),
]


def bare_rate(graph, seconds):
    """Views a second of the plain graph, with no decoding and no server: one at a time on each core."""
    session, view = open_session(graph, CPU_PROVIDER, {}, 1), np.zeros((1, 224, 224, 3), np.uint8)

    def run(_):
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            count += len(session.run(["logits"], {"pixels": view})[0])
        return count / elapsed

    with ThreadPoolExecutor(usable_cores()) as threads:
        return sum(threads.map(run, range(usable_cores())))


@contextmanager
def paused(processes):
    """With all their descendants, as some peers poll while idle."""
    tops = [psutil.Process(process.pid) for process in processes]
    family = [each for top in tops for each in (top, *top.children(recursive=True))]

    def tell(news):
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.send_signal(news)

    tell(signal.SIGSTOP)
    try:
        yield
    finally:
        tell(signal.SIGCONT)


def take_turns(servers, files, rounds, seconds):
    """Each one's loads. Short turns spread a machine's drift over all of them."""
    loads, processes = {name: [] for name in servers}, {process for process, _ in servers.values()}
    for lap in range(rounds):
        for name, (process, connect) in list(servers.items())[:: (-1) ** lap]:
            with paused(processes - {process}):
                if not lap:
                    closed_loop(connect, files, CALLERS, 1.5 * WARM_UP_SECONDS)
                loads[name].append(closed_loop(connect, files, CALLERS, seconds, lap * len(files) // rounds))
    return loads


def agreement(loads):
    ours = ChainMap(*(load.answers for load in loads["cnnreg"]))
    theirs = [answer for peer in PEERS for load in loads[peer] for answer in load.answers.items()]
    return statistics.mean(ours[place] == top for place, top in theirs if place in ours)


@click.command()
@common.registry_option
@common.images_option
@common.only_option
@click.option("--seconds", default=3.0, help="Of each turn.")
@click.option("--rounds", default=6, help="Turns for each server.")
@click.option("--instances", default=usable_cores(), help="Copies of the model in each peer.")
@click.option(
    "--max-batch", type=click.IntRange(2), help="Images in a peer's batch.  [default: 4, or 2 of ten crops]"
)
def main(registry, images, only, seconds, rounds, instances, max_batch):
    models, files = common.exported(registry, "resnet18", "resnet50"), common.photos(images)
    ours, best = {}, {}
    common.print_header("Images/s", "cnnreg", *PEERS, "network alone", "same top class")
    for case, (model, tta, camera) in CASES.items():
        if only not in case:
            continue
        if not any(each.name == model for each in models.versions()):
            cnnreg("quantize", "resnet50", images, "--registry", registry)
        graph = models.file(models.resolve(model), CLASSIFIER)
        sent = [common.as_camera_file(file) for file in files[:8]] if camera else files
        with Server(registry, model) as server, ExitStack() as stack:
            connect = partial(grpc_caller, server.address, model)
            servers = {"cnnreg": (server.process, partial(connect, tta))}
            batch = max_batch or (2 if tta == "ten-crop" else 4)
            for peer in PEERS:
                servers[peer] = stack.enter_context(running(peer, graph, tta, sent[0], instances, batch))
            if tta == "ten-crop":
                servers["adaptive"] = server.process, partial(connect, "adaptive")
            loads = take_turns(servers, sent, rounds, seconds)
        rates = {name: statistics.mean(load.rate for load in each) for name, each in loads.items()}
        ours[case], best[case] = rates["cnnreg"], max(map(rates.get, PEERS))
        if "adaptive" in rates:
            ours["adaptive"] = rates["adaptive"]
        bare = bare_rate(graph, seconds) / (10 if tta == "ten-crop" else 1)
        common.print_row(case, ours[case], *map(rates.get, PEERS), bare, f"{agreement(loads):.1%}")

    common.print_header("cnnreg", "images/s", "Against the best peer's", "Ratio", "Target", "")
    for case, against, least in TARGETS:
        if case in ours and against in best:
            ratio = ours[case] / best[against]
            common.print_row(case, ours[case], against, ratio, least, common.verdict(ratio >= least))


if __name__ == "__main__":
    main()
