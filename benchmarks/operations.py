"""`python -m benchmarks.operations overload|soak|swap`: how the server bears up."""

import random
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import click
import grpc

from benchmarks import common
from benchmarks.load import closed_loop, grpc_caller, stub_for
from benchmarks.overload import overload
from cnnreg import Client
from cnnreg.protos.classifier_pb2 import ClassifyRequest
from cnnreg.registry import aliases
from tests.serving import Server, eventually
from tests.support import cnnreg


@click.group()
def main():
    pass


main.add_command(overload)


@main.command()
@common.registry_option
@common.images_option
@common.device_option
@click.option("--minutes", default=15.0)
@click.option("--pause", default=0.0, help="Seconds that each of the three callers rests between calls.")
def soak(registry, images, device, minutes, pause):
    """Mixed sizes, formats, models, protocols, bad files and abandoned calls, while watching memory."""
    common.exported(registry, "resnet18", "resnet50")
    good = common.photos(images, 100)
    good += [common.as_camera_file(good[0]), common.resaved(good[1], "JPEG", (3000, 150))]
    good += [
        common.resaved(good[2], format, size) for format in ("PNG", "WEBP") for size in ((1, 1), (1600, 1200))
    ]
    bad = [b"", b"not an image", *(file[: len(file) // 2] for file in good[:10])]
    # Mostly a small network, so that many images pass in the time.
    small = cnnreg("export", "lenet5", "--untrained", "--registry", registry).stdout.strip()
    uses = [(small, "center"), (small, "ten-crop"), (small, "multi-scale")] * 25 + [
        ("resnet18", "center")
    ] * 3
    uses += [("resnet18", "adaptive"), ("resnet18", "dense"), ("resnet18+resnet50", "center")]
    end, answered = time.monotonic() + 60 * minutes, Counter()

    def caller(seed):
        chance = random.Random(seed)
        with Client(server.address) as client, stub_for(server.address) as stub:
            while time.monotonic() < end:
                (model, tta), sent = chance.choice(uses), chance.sample(good + bad, chance.randint(1, 3))
                records = client.classify(model, sent, tta=tta)
                assert [record.error is not None for record in records] == [file in bad for file in sent]
                answered[seed] += len(sent)
                if chance.random() < 0.1:
                    with suppress(grpc.RpcError):
                        stub.Classify(ClassifyRequest(model=model, images=sent), timeout=0.01)
                time.sleep(pause)

    with Server(registry, device=device) as server, ThreadPoolExecutor(3) as threads:
        callers = threads.map(caller, range(3))
        common.print_header("Until minute", "Images", "Memory: median, MB", "Highest, MB", "Open files")
        for part in range(1, 6):
            memory = []
            while time.monotonic() < end - (5 - part) * 12 * minutes:
                time.sleep(1)
                memory.append(server.memory() // 10**6)
            files = sum(child.num_fds() for child in server.children())
            common.print_row(
                part * minutes / 5, answered.total(), statistics.median_low(memory), max(memory), files
            )
        list(callers)


@contextmanager
def _two_versions():
    """A new registry in which `model` is ResNet-18, then ResNet-34: different graphs, so a swap must load."""
    with tempfile.TemporaryDirectory() as folder:
        for network in ("resnet18", "resnet34"):
            cnnreg("export", network, "--name", "model", "--registry", folder)
        yield common.exported(Path(folder))


@main.command()
@common.images_option
@common.device_option
@click.option("--moves", default=50)
def swap(images, device, moves):
    """Move an alias again and again under full load. Any failed call ends the run."""
    files = common.photos(images)
    with _two_versions() as registry:
        aliases.move(registry, "model@prod", 1)
        with Server(registry, "model@prod", device=device) as server, Client(server.address) as client:
            load = partial(
                closed_loop, partial(grpc_caller, server.address, "model@prod", "center"), files, 8
            )

            def move(number):
                aliases.move(registry, "model@prod", number)
                start = time.perf_counter()
                eventually(lambda: client.describe("model@prod").model == f"model:{number}")
                return time.perf_counter() - start

            common.print_header("", "Images/s", "p50, ms", "p99, ms")
            for number in (2, 1):
                move(number)
                steady = load(8)
                common.print_row(
                    f"version {number}", steady.rate, steady.milliseconds(50), steady.milliseconds(99)
                )
            with ThreadPoolExecutor(1) as thread:
                moving, runs = thread.submit(lambda: [move(2 - n % 2) for n in range(moves)]), []
                while not moving.done():
                    runs.append(load(8))
            during = runs[0]._replace(latencies=[latency for run in runs for latency in run.latencies])
            rate = statistics.mean(run.rate for run in runs)
            common.print_row(f"during {moves} moves", rate, during.milliseconds(50), during.milliseconds(99))
            delays = moving.result()
            print(f"From move to swap: median {statistics.median(delays):.2f} s, longest {max(delays):.2f} s")


if __name__ == "__main__":
    main()
