"""What to try first on a GPU. Each step runs in a process of its own, so one failure hides no other."""

import csv
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks import common
from benchmarks.gpu.engine import Probe
from benchmarks.load import closed_loop, grpc_caller, many_callers
from benchmarks.rates import listed, score_rate
from cnnreg import Classifier, Client, Registry
from cnnreg.errors import OverloadedError
from tests.serving import Server, eventually
from tests.support import ROOT, cnnreg

CLIENTS = 5
SECONDS = 3  # of each timing
WARM_UP_SECONDS = 12  # in which load gets a model its large batches


def _pytest(*words):
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    subprocess.run([*command, *words], cwd=ROOT, check=True)


def decoding(registry, images, device):
    _pytest("-s", "tests/inference/test_gpu_decoding.py")


def tests(registry, images, device):
    """Those in tests/real need the hub, so `answers` stands for them."""
    others = [
        "tests/inference/test_engine.py",
        "tests/inference/test_protocols.py",
        "tests/training/test_train.py",
    ]
    _pytest("-n", "6", *others)


def answers(registry, images, device):
    with (images.parent / "reference.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if (images.parent / row["file"]).exists()]
    for tta in ("center", "ten-crop"):
        wanted = [row for row in rows if (row["network"], row["tta"]) == ("resnet18", tta)]
        with Classifier("resnet18", registry=registry, tta=tta, device=device) as classifier:
            found = [each.top[0] for each in classifier.classify([images.parent / r["file"] for r in wanted])]
        pairs = list(zip(found, wanted, strict=True))
        same = sum(best.index == int(row["class"]) for best, row in pairs)
        gap = statistics.median(abs(best.probability - float(row["probability"])) for best, row in pairs)
        print(f"ResNet-18, {tta}: the reference's class for {same} of {len(pairs)}; median gap {gap:.4f}")
        assert same >= 0.98 * len(pairs)
        assert gap <= 0.01


def device_memory(server):
    """MiB that the driver has given to the server's processes."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    ours = {child.pid for child in psutil.Process(server.process.pid).children(recursive=True)}
    rows = csv.reader(subprocess.check_output(query, text=True).splitlines())
    return sum(int(used) for pid, used in rows if int(pid) in ours)


def start(registry, images, device):
    began, photo = time.perf_counter(), common.photos(images, 1)
    with Server(registry, "resnet50", device=device) as server, Client(server.address) as client:
        print(server.greeting.strip())
        assert device == "cpu" or "nvJPEG" in server.greeting, server.log
        print(f"Ready in {time.perf_counter() - began:.1f} s, with {device_memory(server):,} MiB")
        took = common.seconds_of(partial(client.classify, "resnet50", photo, tta="multi-scale"))
        client.classify("resnet50", common.photos(images), tta="multi-scale")
        print(f"The first multi-scale answer took {took:.1f} s; then {device_memory(server):,} MiB")
        assert not [line for line in server.log.splitlines() if not line.startswith("{")], server.log


def batches(registry, images, device):
    began, files, probe = time.perf_counter(), common.photos(images), Probe(registry, "resnet50", device)
    print(f"All batches were planned in {time.perf_counter() - began:.1f} s")
    print(f"The network alone: {probe.network_alone(SECONDS):,.0f} views/s")
    for tta in ("center", "ten-crop"):
        rate, means = probe.stream(tta, files, SECONDS)
        print(f"In one process, {tta}: {rate:,.0f}/s; each stage's mean batch and ms: {means}")


def scoring(registry, images, device):
    with tempfile.TemporaryDirectory() as folder:
        source = listed(common.photos(images), Path(folder))
        for tta in ("center", "ten-crop"):
            rate = score_rate(registry, "resnet50", tta, source, device, 2 * SECONDS, WARM_UP_SECONDS)
            print(f"score, {tta}: {rate:,.0f}/s")


def serving(registry, images, device):
    files = common.photos(images)
    with Server(registry, "resnet50", "--metrics", "127.0.0.1:0", device=device) as server:

        def totals():
            names = [f"cnnreg_batch_size_{total}" for total in ("sum", "count")]
            return np.array(
                [[server.metric(n, stage=stage) for stage in ("decode", "network")] for n in names]
            )

        alone = closed_loop(partial(grpc_caller, server.address, "resnet50", "center"), files, 1, 1)
        print(f"One caller: p50 {alone.milliseconds(50):.1f} ms, p99 {alone.milliseconds(99):.1f} ms")
        many_callers(server.address, "resnet50", "center", files, CLIENTS, WARM_UP_SECONDS - 2)
        before, rate = totals(), many_callers(server.address, "resnet50", "center", files, CLIENTS, SECONDS)
        decoded, run = np.divide(*(totals() - before))
        print(f"Many callers: {rate:,.0f}/s, decoded {decoded:.0f} and run {run:.0f} at a time")


def swap(registry, images, device):
    """An alias moves under traffic; then another graph meets a full GPU, and loads once there is room."""
    import cupy

    files = common.photos(images)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        here = ["--registry", folder]
        for version in map((source := Registry(registry)).resolve, ["resnet18", "resnet50"]):
            graphs = {name: source.file(version, name) for name in version.manifest.files}
            Registry(folder).register("live", version.manifest, graphs)
        cnnreg("alias", "live@prod", "1", *here)
        with Server(folder, device=device) as server, Client(server.address, patience=0) as client:

            def answering():
                return client.classify("live", files[:1], tta="center")[0].model

            assert answering() == "live:1"
            cnnreg("alias", "live@prod", "2", *here)
            moved = threads.submit(common.seconds_of, partial(eventually, lambda: answering() == "live:2"))
            connect, slowest = partial(grpc_caller, server.address, "live", "center"), 0
            while not (slowest and moved.done()):
                slowest = max(slowest, closed_loop(connect, files, 8, 1).milliseconds(100))
            print(f"Swapped in {moved.result():.1f} s; no call failed, and the slowest took {slowest:.0f} ms")

            with cupy.cuda.Device(int(device.partition(":")[2])) as gpu:
                hog = cupy.cuda.Memory(gpu.mem_info[0] - 2**25)
            try:
                print(
                    "On a full GPU:", client.classify("live", files[:1], tta="dense")[0].error or "answered"
                )
            except OverloadedError as error:
                print("On a full GPU:", error)
            del hog
            assert answering() == "live:2"
            assert not any(each.error for each in client.classify("live", files, tta="dense"))


def scripts(registry, images, device):
    from benchmarks.gpu.scripts import Scripts

    files, torch_scripts = common.photos(images), Scripts("resnet50", device, SECONDS)
    print(f"The stock script, center: {torch_scripts.stock(files, 'center'):,.0f}/s")
    print(f"The expert script, center: {torch_scripts.expert(files, 'center'):,.0f}/s")


# With the most seconds for each, which add up to less than eight minutes.
STEPS = {
    decoding: 30,
    tests: 80,
    answers: 30,
    start: 50,
    batches: 50,
    scoring: 75,
    serving: 50,
    swap: 60,
    scripts: 50,
}


def run_steps(options):
    """Run every step, print a table, and return whether all passed."""
    results = []
    for step, limit in STEPS.items():
        print(f"\n## {step.__name__}", flush=True)
        command = [sys.executable, "-um", "benchmarks.gpu", "--step", step.__name__, *options]
        began, process = time.perf_counter(), subprocess.Popen(command, cwd=ROOT, process_group=0)
        try:
            result = "**failed**" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            result = "**out of time**"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        results.append((step.__name__, time.perf_counter() - began, limit, result))
    common.print_header("Step", "Seconds", "Limit", "Result")
    for row in results:
        common.print_row(*row)
    return all(row[-1] == "passed" for row in results)
