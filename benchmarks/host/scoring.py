"""The rows for `score`."""

import io
import itertools
import tarfile
import time

import numpy as np
import onnxruntime
import psutil
from PIL import Image

from benchmarks.host.measuring import (
    GPU,
    MODEL,
    TARGETS,
    at_least,
    at_most,
    cpu_seconds,
)
from benchmarks.rates import listed, score_rate, timed_job
from cnnreg import Registry
from cnnreg.registry.manifest import CLASSIFIER


def sources(files, folder, count):
    """A folder and some tar shards of `count` images each. They are hard links, which take no room."""
    listed(files, folder, 0)
    with tarfile.open(folder / "shard.tar", "w") as shard:
        for number in range(2000):
            shard.add(folder / f"{number % len(files)}.jpg", f"{number}.jpg")
    for kind in ("files", "shards"):
        (folder / kind).mkdir()
    for number in range(count):
        (parent := folder / "files" / str(number // 1000)).mkdir(exist_ok=True)
        (parent / f"{number}.jpg").hardlink_to(folder / f"{number % len(files)}.jpg")
    for number in range(count // 2000):
        (folder / "shards" / f"{number}.tar").hardlink_to(folder / "shard.tar")
    return {"files": folder / "files", "tar shards": folder / "shards"}


def device_process_seconds():
    """It is the first that `score` starts after the resource tracker."""
    children = [child for child in psutil.Process().children() if "spawn_main" in " ".join(child.cmdline())]
    return cpu_seconds(min(children, key=lambda child: child.pid))[0]


def on_a_gpu(registry, folder, baseline):
    for kind, source in sources(baseline.files, folder, 300_000).items():
        for tta, (most, least) in TARGETS.items():
            before = baseline.scale()
            took, images, used = timed_job(
                registry, MODEL, tta, source, GPU, baseline.seconds, 2, device_process_seconds
            )
            scale = (before + baseline.scale()) / 2
            at_least(f"`score` from {kind}, `{tta}`: images/s", images / took * scale, least)
            if kind == "files":
                at_most(f"`score`, `{tta}`: the device's process, µs", 1e6 * used / images / scale, most)


def bare_loop(graph, paths, seconds):
    """Images a second from Pillow and ONNX Runtime alone, on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, start = (
        onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"]),
        time.perf_counter(),
    )
    for count, path in enumerate(itertools.cycle(paths), 1):
        image = (
            Image.open(io.BytesIO(path.read_bytes()))
            .convert("RGB")
            .resize((40, 40), Image.Resampling.BILINEAR)
        )
        (logits,) = session.run(["logits"], {"pixels": np.asarray(image)[None, 4:36, 4:36]})[0]
        powers = np.exp(logits - logits.max())
        np.argsort(-powers / powers.sum())[:5]
        if (elapsed := time.perf_counter() - start) > seconds:
            return count / elapsed
    return 0.0


def on_a_cpu(registry, files, folder, seconds):
    models = Registry(registry)
    ours = score_rate(registry, "tiny", "center", listed(files, folder), "cpu", seconds)
    bare = bare_loop(models.file(models.resolve("tiny"), CLASSIFIER), sorted(folder.glob("*.jpg")), seconds)
    at_least("A CPU: `score` ÷ a bare loop", ours / bare, 1)
