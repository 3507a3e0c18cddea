"""What a shadow costs callers: `python -m benchmarks.shadows`. Run it on a machine that does nothing else."""

import itertools
import tempfile
import time
from functools import partial

import click
import numpy as np
from msgspec.structs import replace

from benchmarks import common
from benchmarks.load import closed_loop, grpc_caller
from cnnreg import Client, Registry
from cnnreg.registry import aliases
from cnnreg.registry.manifest import CLASSIFIER
from tests.serving import Server, eventually

NETWORK, ALIAS = "resnet18", "model@prod"
MEAN_PAUSE_SECONDS = 0.05  # of the lone caller, so that calls arrive while the shadow is at work


def lone_caller(connect, files, seconds):
    latencies, random, end = [], np.random.default_rng(0), time.perf_counter() + seconds
    with connect() as call:
        for file in itertools.takewhile(lambda _: time.perf_counter() < end, itertools.cycle(files)):
            time.sleep(random.exponential(MEAN_PAUSE_SECONDS))
            latencies.append(common.seconds_of(partial(call, file)))
    return latencies


def eight_callers(connect, files, seconds):
    return closed_loop(connect, files, 8, seconds).latencies


@click.command()
@common.registry_option
@common.images_option
@click.option("--device", default="cpu")
@click.option("--seconds", default=20.0, help="Of each row.")
def main(registry, images, device, seconds):
    files, source = common.photos(images), common.exported(registry, NETWORK)
    version = source.resolve(NETWORK)
    manifest, graph = replace(version.manifest, fingerprint=None), source.file(version, CLASSIFIER)
    common.print_header("Load", "Shadow", "Calls", "p50, ms", "p99, ms", "Images compared")
    with tempfile.TemporaryDirectory() as folder:
        registry = Registry(folder)
        for _ in range(2):
            registry.register("model", manifest, {CLASSIFIER: graph})
        aliases.move(registry, ALIAS, 1)
        for load, share in itertools.product((lone_caller, eight_callers), (0, 100)):
            aliases.move(registry, ALIAS, 2, share=share, shadow=True)
            # A server for each row, so that none inherits the last one's queue.
            with Server(registry, ALIAS, device=device) as server, Client(server.address) as client:

                def compared(client=client):
                    return sum(each.images for each in client.status().traffic if each.shadow)

                client.classify(ALIAS, files[0], tta="center")
                before = share and eventually(compared)  # once the shadow has loaded
                latencies = load(partial(grpc_caller, server.address, ALIAS, "center"), files, seconds)
                milliseconds = (1000 * np.percentile(latencies, [50, 99])).tolist()
                title = load.__name__.replace("_", " ")
                common.print_row(title, f"{share}%", len(latencies), *milliseconds, compared() - before)


if __name__ == "__main__":
    main()
