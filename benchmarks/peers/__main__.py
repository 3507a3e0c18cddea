"""`python -m benchmarks.peers`: images a second from JPEG bytes to the top five, with eight callers."""

import re
import statistics
import time
from collections import ChainMap
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import common
from benchmarks.load import WARM_UP_SECONDS, call_until, closed_loop, grpc_caller, http_caller, paused
from benchmarks.peers.hosting import PEERS, model_settings, running
from cnnreg import Registry
from cnnreg.service.inference.devices import usable_cores
from tests.serving import Server
from tests.support import cnnreg

CALLERS = 8
MOBILENET = "timm/mobilenetv3_small_100.lamb_in1k"
WITH_VNNI = "vnni" in Path("/proc/cpuinfo").read_text()


class Work(NamedTuple):
    model: str
    tta: str = "center"
    camera: bool = False  # whether the files are of 12 megapixels


class Row(NamedTuple):
    title: str
    ours: Work
    theirs: Work
    target: float  # the least ratio to the best peer


def same(title, work, target):
    return Row(title, work, work, target)


def early(title, model, tta, target, parent=None):
    """Ours stops early, and so keeps only the top class of what the peers compute in full."""
    name = "adaptive" if tta == "ten-crop" else f"adaptive-{tta}"
    return Row(f"{title}, `{name}` (top class only)", Work(model, name), Work(parent or model, tta), target)


ROWS = [
    same("ResNet-50, `center`", Work("resnet50"), 1.1),
    same("ResNet-50, `ten-crop`", Work("resnet50", "ten-crop"), 1.1),
    early("ResNet-50", "resnet50", "ten-crop", 4),
    same("ResNet-50 in INT8, `center`", Work("resnet50-int8"), 1.0),
    same("ResNet-18, 12 megapixels", Work("resnet18", camera=True), 2.3),
    same("MobileNetV3, `center`", Work("mobilenet"), 1.0),
    same("VGG-16, `center`", Work("vgg16"), 1.4),
    early("ResNet-18", "resnet18", "multi-scale", 5),
    early("INT8 against fp32 ResNet-18", "resnet18-int8", "multi-scale", 12 if WITH_VNNI else 8, "resnet18"),
    early("ResNet-50", "resnet50", "multi-scale", 5),
    early("ResNet-18", "resnet18", "googlenet-144", 6),
]
LONGER = 4  # times, for turns with many views: what stopping early saves varies from photo to photo
HTTP_TARGET = 0.95  # of our gRPC


def make(registry, model, images):
    """Export, import or quantize the model, unless the registry has it."""
    if not any(each.name == model for each in Registry(registry).versions()):
        if model.endswith("-int8"):
            make(registry, parent := model.removesuffix("-int8"), images)
            words = ["quantize", parent, images]
        else:
            words = ["import", f"hf://{MOBILENET}"] if model == "mobilenet" else ["export", model]
        cnnreg(*words, "--name", model, "--registry", registry)


def take_turns(servers, files, rounds, seconds):
    """Each one's loads. Short turns spread a machine's drift over all of them."""
    loads, processes = {name: [] for name in servers}, {process for process, _ in servers.values()}
    for lap in range(rounds):
        for name, (process, connect) in list(servers.items())[:: (-1) ** lap]:
            with paused(processes - {process}):
                if not lap:
                    warm_up(connect, files)
                loads[name].append(closed_loop(connect, files, CALLERS, seconds, lap * len(files) // rounds))
    return loads


def warm_up(connect, files):
    until = time.perf_counter() + WARM_UP_SECONDS
    call_until(lambda: time.perf_counter() >= until, connect, files, CALLERS)


def agreement(ours, theirs):
    """How many of the images that both saw had the same top class."""
    ours, theirs = (ChainMap(*(load.answers for load in loads)) for loads in (ours, theirs))
    same = [ours[place] == top for place, top in theirs.items() if place in ours]
    return f"{sum(same)} of {len(same)}"


@click.command()
@common.registry_option
@common.images_option
@click.option("--only", default="", help="Run just the rows whose title matches this pattern.")
@click.option("--seconds", default=3.0, help="Of each turn.")
@click.option("--peer", "peers", type=click.Choice(PEERS), multiple=True, default=list(PEERS))
@click.option("--rounds", default=6, help="Turns for each server.")
@click.option("--instances", default=usable_cores(), help="Copies of the model in each peer.")
@click.option(
    "--max-batch",
    type=click.IntRange(1),
    help="Images in a peer's batch.  [default: 4 crops, 2 of ten, or else 1]",
)
def main(registry, images, only, seconds, peers, rounds, instances, max_batch):
    photos, rows = common.photos(images), [row for row in ROWS if re.search(only, row.title)]
    for model in dict.fromkeys(work.model for row in rows for work in (row.theirs, row.ours)):
        make(registry, model, images)
    titles = "Ratio", "Target", "", "HTTP ÷ gRPC", "", "Same top class"
    common.print_header("Images/s", "gRPC", "HTTP", *peers, *titles)
    for work in dict.fromkeys(row.theirs for row in rows):
        group = [row for row in rows if row.theirs == work]
        files = list(map(common.as_camera_file, photos[:8])) if work.camera else photos
        batch = max_batch or {"center": 4, "ten-crop": 2}.get(work.tta, 1)
        with Server(registry, "--http", "127.0.0.1:0") as server, ExitStack() as stack:
            servers = {
                (row, caller): (server.process, partial(caller, address, row.ours.model, row.ours.tta))
                for row in group
                for caller, address in ((grpc_caller, server.address), (http_caller, server.url))
            }
            for _, connect in servers.values():
                with connect() as call:
                    call(files[0])  # which loads the model
            settings = model_settings(Registry(registry), work.model, work.tta)
            for peer in peers:
                servers[peer] = stack.enter_context(running(peer, settings, files[0], instances, batch))
            loads = take_turns(servers, files, rounds, seconds * (1 if work.tta == "center" else LONGER))
        rates = {name: statistics.mean(load.rate for load in each) for name, each in loads.items()}
        for row in group:
            grpc, http, theirs = rates[row, grpc_caller], rates[row, http_caller], [rates[p] for p in peers]
            ratio, share = grpc / max(theirs), http / grpc
            verdicts = common.verdict(ratio >= row.target), share, common.verdict(share >= HTTP_TARGET)
            agreed = agreement(loads[row, grpc_caller], [load for peer in peers for load in loads[peer]])
            common.print_row(row.title, grpc, http, *theirs, ratio, f"{row.target:g}", *verdicts, agreed)


if __name__ == "__main__":
    main()
