"""`python -m benchmarks.operations overload`: the good answers of a server that is offered far too much."""

import itertools
import os
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import click
import numpy as np
from grpc import StatusCode

from benchmarks import common
from benchmarks.load import WARM_UP_SECONDS, call_until, closed_loop, grpc_caller, paused, stub_for
from cnnreg.protos.classifier_pb2 import ClassifyRequest
from tests.serving import Server

CALLERS, EXCESS, PARTS = 8, 5, 4
TURN_SECONDS = 0.25
_BATCH_SECONDS = 0.05  # answers that are closer than this came from one batch


@click.command()
@common.registry_option
@common.images_option
@common.device_option
@click.option("--seconds", default=120, help="That each server runs.")
@click.option("--deadline", default=2.0, help="Of each call, in seconds that its server runs; 0 for none.")
def overload(registry, images, device, seconds, deadline):
    """Offer five times ResNet-50's capacity, whatever comes back.

    A second server shows the capacity meanwhile, with eight callers. The two take short turns on the same
    cores, so a machine's drift slows both alike.
    """
    common.exported(registry, "resnet50")
    files = common.photos(images)
    # Or the sender, which is five times as busy as at capacity, takes that time from the server.
    *server_cores, sender_core = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, server_cores)
    with (
        Server(registry, "resnet50", device=device) as steady,
        Server(registry, "resnet50", device=device) as full,
    ):
        os.sched_setaffinity(0, [sender_core])
        connect, other = (partial(grpc_caller, each.address, "resnet50", "center") for each in (steady, full))
        closed_loop(connect, files, CALLERS, WARM_UP_SECONDS)
        capacity = closed_loop(other, files, CALLERS, 3 * WARM_UP_SECONDS).rate
        print(f"Capacity at the start: {capacity:.2f} images/s")
        done = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            answers = thread.submit(call_until, done.is_set, connect, files, CALLERS)
            try:
                marks, calls = _flood(full, steady, files, EXCESS * capacity, seconds, deadline)
            finally:
                done.set()
    _report(marks, calls, answers.result())


def _flood(server, other, files, rate, seconds, deadline):
    """Returns the time and the server's memory at each part's edges, and each call's start, end and code."""
    requests = itertools.cycle([ClassifyRequest(model="resnet50", tta="center", images=[f]) for f in files])
    marks, calls, offered = [], [], 0
    turns, spare = round(seconds / PARTS / TURN_SECONDS), round(2 / TURN_SECONDS)

    def note(sent, call):
        calls.append((sent, time.perf_counter(), call.code()))

    with stub_for(server.address) as stub:
        # Spare turns fill the queue first, and let the last part's batches end under load.
        for turn in range(spare + PARTS * turns + spare):
            if turn % turns == spare % turns and turn >= spare:
                marks.append((time.perf_counter(), server.memory()))
            with paused([other.process]):
                start = time.perf_counter()
                while (due := offered / rate - turn * TURN_SECONDS) < TURN_SECONDS:
                    time.sleep(max(0, start + due - time.perf_counter()))
                    call = stub.Classify.future(next(requests), timeout=2 * deadline or None)
                    call.add_done_callback(partial(note, time.perf_counter()))
                    offered += 1
                time.sleep(max(0, start + TURN_SECONDS - time.perf_counter()))
            with paused([server.process]):
                time.sleep(TURN_SECONDS)
    return marks[: PARTS + 1], calls


def _answered_between(edges, times):
    """A batch's answers are spread over the time that it took, or one near an edge would tip the count."""
    times = np.sort(times)
    (last,) = (np.diff(times, append=np.inf) > _BATCH_SECONDS).nonzero()
    return np.diff(np.interp(edges, times[last], last))


def _report(marks, calls, answers):
    edges, memory = zip(*marks, strict=True)
    good = _answered_between(edges, [end for _, end, code in calls if code == StatusCode.OK])
    capacity = _answered_between(edges, answers)
    common.print_header(
        "Part", "Capacity, images", "Good, of capacity", "Refused", "Late", "Refusal p50, ms", "Memory, MB"
    )
    for part, (first, last) in enumerate(itertools.pairwise(edges)):
        own = [(code, end - start) for start, end, code in calls if first <= end < last]
        refusals = [took for code, took in own if code == StatusCode.RESOURCE_EXHAUSTED]
        common.print_row(
            part + 1,
            round(capacity[part]),
            f"{good[part] / capacity[part]:.1%}",
            len(refusals),
            Counter(code for code, _ in own)[StatusCode.DEADLINE_EXCEEDED],
            1000 * statistics.median(refusals or [0.0]),
            memory[part + 1] // 10**6,
        )
