"""`python -m benchmarks.width`: each feature through each interface, on small and large inputs."""

import itertools
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click
import numpy as np
import tritonclient.grpc as triton

from benchmarks import common
from benchmarks.common import seconds_of
from benchmarks.load import WARM_UP_SECONDS, closed_loop, grpc_caller
from benchmarks.rates import listed, score_rate
from cnnreg import Classifier, Client
from tests.serving import Server
from tests.support import cnnreg


def commands(registry, photo, camera, device):
    """Title, words, repeats, and the most seconds allowed."""
    here = ["--registry", registry, "--device", device]
    fresh = ["--registry", "fresh"]
    return [
        ("`--help`", ["--help"], 5, 0.3),
        ("`list`", ["list", "--registry", registry], 5, 0.7),
        ("`classify resnet18`, one photo", ["classify", "resnet18", photo, *here], 5, 2),
        ("`classify resnet18`, 12 megapixels", ["classify", "resnet18", camera, *here], 3, None),
        ("`classify vgg16`, one photo", ["classify", "vgg16", photo, *here], 1, None),
        ("`export resnet18`, weights cached", ["export", "resnet18", *fresh], 1, None),
        ("`export resnet18` again", ["export", "resnet18", *fresh], 3, None),
        ("`export vgg16`, weights cached", ["export", "vgg16", *fresh], 1, None),
        ("`pull resnet18`", ["pull", "resnet18", "pulled", *fresh], 1, None),
        ("`import` of that folder", ["import", "pulled", "--registry", "other"], 1, None),
        ("`locate resnet50`, one photo", ["locate", "resnet50", photo, *here], 1, None),
        ("`locate resnet50`, 12 megapixels", ["locate", "resnet50", camera, *here], 1, None),
        ("`explain map resnet50`", ["explain", "map", "resnet50", photo, *here], 1, None),
        ("`explain occlusion resnet18`", ["explain", "occlusion", "resnet18", photo, *here], 1, None),
    ]


def time_commands(registry, files, device, folder):
    (folder / "photo.jpg").write_bytes(files[0])
    (folder / "camera.jpg").write_bytes(common.as_camera_file(files[0]))
    common.print_header("Command", "Seconds", "Limit", "")
    for title, words, repeats, limit in commands(registry, "photo.jpg", "camera.jpg", device):
        took = seconds_of(partial(cnnreg, *words, cwd=folder), repeats)
        common.print_row(title, took, limit or "", common.verdict(took <= limit) if limit else "")
    start = time.perf_counter()
    with Server(registry, "resnet50", device=device) as server:
        took, limit = time.perf_counter() - start, 5 if "using cpu" in server.greeting else 30
        common.print_row("`serve resnet50`, until ready", took, limit, common.verdict(took <= limit))
        remote = partial(cnnreg, "classify", "resnet50", "photo.jpg", "--server", server.address, cwd=folder)
        common.print_row("`classify resnet50 --server`", seconds_of(remote, 3), "", "")
        connect = partial(grpc_caller, server.address, "resnet50", "center")
        alone = closed_loop(connect, files, 1, 5)
        closed_loop(connect, files, 32, 2 * WARM_UP_SECONDS)
        print(f"\nOne caller: p50 {alone.milliseconds(50):.0f} ms, p99 {alone.milliseconds(99):.0f} ms")
        print(f"The server holds {server.memory() // 10**6} MB after 32 callers")


@contextmanager
def open_inference_caller(address, model, tta):
    def call(image):
        tensor = triton.InferInput("image", [1], "BYTES").set_data_from_numpy(np.array([image], object))
        return client.infer(model, [tensor], parameters={"tta": tta}).as_numpy("probabilities").argmax()

    with triton.InferenceServerClient(address) as client:
        yield call


def steady_rate(records, seconds):
    """Of an endless stream, once its first answers are out."""
    for _ in range(8):
        next(records)
    start = time.perf_counter()
    for count, record in enumerate(records, 1):
        assert record.error is None, record.error
        if (elapsed := time.perf_counter() - start) > seconds:
            return count / elapsed
    return 0.0


def time_interfaces(registry, files, device, folder, seconds):
    alexnet = cnnreg("export", "alexnet", "--untrained", "--registry", registry).stdout.strip()
    lenet = cnnreg("export", "lenet5", "--untrained", "--registry", registry).stdout.strip()
    thumbnails = [common.resaved(file, "JPEG", (64, 48)) for file in files[:50]]
    cases = [
        ("LeNet-5, thumbnails", lenet, "center", thumbnails),
        ("ResNet-18, thumbnails", "resnet18", "center", thumbnails),
        ("ResNet-18", "resnet18", "center", files),
        ("ResNet-18, PNG", "resnet18", "center", [common.resaved(file, "PNG") for file in files[:20]]),
        (
            "ResNet-18, 12 megapixels",
            "resnet18",
            "center",
            [common.as_camera_file(file) for file in files[:4]],
        ),
        ("ResNet-18, `dense`", "resnet18", "dense", files),
        ("AlexNet", alexnet, "center", files),
        ("VGG-16", "vgg16", "center", files),
        ("ResNet-18 + ResNet-50", "resnet18+resnet50", "center", files),
    ]
    common.print_header(
        "Images/s", "`Classifier`", "`score`", "gRPC, 8 callers", "Open Inference", "`Client.stream`"
    )
    for title, model, tta, sent in cases:
        warm_up = WARM_UP_SECONDS * (4 if model == "vgg16" else 1)
        with Classifier(model, registry=registry, tta=tta, device=device) as classifier:
            steady_rate(classifier.classify(itertools.cycle(sent)), warm_up)
            local = steady_rate(classifier.classify(itertools.cycle(sent)), seconds)
        rates = [
            local,
            score_rate(registry, model, tta, listed(sent[:100], folder), device, seconds, warm_up),
        ]
        with Server(registry, model, device=device) as server, Client(server.address) as client:
            closed_loop(partial(grpc_caller, server.address, model, tta), sent, 8, warm_up)
            for caller in (grpc_caller, open_inference_caller):
                rates.append(closed_loop(partial(caller, server.address, model, tta), sent, 8, seconds).rate)
            batch = list(itertools.islice(itertools.cycle(sent), int(local * seconds)))
            rates.append(len(batch) / seconds_of(partial(client.classify, model, batch, tta=tta)))
        common.print_row(title, *rates)


@click.command()
@common.registry_option
@common.images_option
@click.option("--only", type=click.Choice(["commands", "interfaces"]))
@common.device_option
@click.option("--seconds", default=3.0, help="Of each rate.")
def main(registry, images, only, device, seconds):
    common.exported(registry, "resnet18", "resnet50", "vgg16")
    files = common.photos(images)
    with tempfile.TemporaryDirectory() as folder:
        if only != "interfaces":
            time_commands(registry, files, device, Path(folder))
        if only != "commands":
            time_interfaces(registry, files, device, Path(folder), seconds)


if __name__ == "__main__":
    main()
