"""INT8 against fp32: `python -m benchmarks.quantization PHOTOS [--network resnet50] [--quick]`.

Quantizes the published weights, then times both graphs alone, and shows where the INT8 one spends its time.
"""

import json
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

import click
import numpy as np
import onnxruntime

from cnnreg.cli.output import print_table
from cnnreg.converters.quantization import quantize
from cnnreg.converters.runtime import CpuSession
from cnnreg.registry import Registry
from cnnreg.registry.manifest import CLASSIFIER
from tests.support import cnnreg

BATCH = np.random.default_rng(0).integers(0, 256, (4, 224, 224, 3), np.uint8)


def images_per_second(graph: CpuSession, runs: int) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        graph.run({"pixels": BATCH}, ["logits"])
        times.append(time.perf_counter() - start)
    return len(BATCH) / float(np.median(times))


def time_by_operator(path: Path, folder: Path) -> Counter[str]:
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    images_per_second(CpuSession(path, options), runs=5)  # the profile is written as the session closes
    times: Counter[str] = Counter()
    for event in json.loads(next(folder.glob("profile*.json")).read_text()):
        if event["name"].endswith("_kernel_time"):
            times[event["args"]["op_name"]] += event["dur"]
    return times


@click.command()
@click.argument("photos", type=click.Path(exists=True, path_type=Path))
@click.option("--network", default="resnet50")
@click.option("--quick", is_flag=True, help="Compare on 16 images, and time three batches.")
def main(photos: Path, network: str, quick: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        registry = Registry(Path(scratch, "registry"))
        cnnreg(
            "export", network, "--registry", registry
        )  # in a process of its own, to keep torch out of this
        start = time.perf_counter()
        copy, report = quantize(registry, network, photos, held_out=16 if quick else 500, min_agreement=0)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        click.echo(f"{report}\nQuantized in {seconds:.0f} s and {peak / 1e6:.1f} GB.\n")

        paths = {version: registry.file(version, CLASSIFIER) for version in (registry.resolve(network), copy)}
        rows = [
            (
                version,
                f"{path.stat().st_size / 1e6:.0f}",
                f"{images_per_second(CpuSession(path), 3 if quick else 30):.1f}",
            )
            for version, path in paths.items()
        ]
        print_table(("version", "MB", "images/s"), rows)
        times = time_by_operator(paths[copy], Path(scratch))
        click.echo()
        print_table(
            ("operator", "time"),
            ((name, f"{part / times.total():.1%}") for name, part in times.most_common()),
        )


if __name__ == "__main__":
    main()
