"""`python -m benchmarks.host`: our real CUDA back end over a stand-in that takes no time."""

import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import click

from benchmarks import common
from benchmarks.host import scoring, serving
from benchmarks.host.measuring import (
    MODEL,
    REFERENCE_MICROSECONDS,
    Baseline,
)
from cnnreg import Registry
from cnnreg.images import probe
from tests import fake_gpu
from tests.support import register_tiny


@click.command()
@common.registry_option
@common.images_option
@click.option("--only", type=click.Choice(["score", "serve", "client", "cpu"]))
@click.option("--seconds", default=6.0, help="Of each timing of `score`.")
def main(registry, images, only, seconds):
    common.exported(registry, MODEL)
    files = [file for file in common.photos(images) if probe(file).plain_jpeg]
    os.environ.update(environment := fake_gpu.environment("instant"))
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    with closing(Baseline(files, seconds)) as baseline, tempfile.TemporaryDirectory() as scratch:

        def folder():
            return Path(tempfile.mkdtemp(dir=scratch))

        print(f"An empty handler takes {REFERENCE_MICROSECONDS * baseline.scale():.0f} µs here.")
        common.print_header(f"Scaled to {REFERENCE_MICROSECONDS} µs", "Measured", "Target", "")
        if only in (None, "score"):
            scoring.on_a_gpu(registry, folder(), baseline)
        if only in (None, "serve"):
            serving.on_a_gpu(registry, baseline)
        if only in (None, "client"):
            serving.client(baseline)
        if only in (None, "cpu"):  # with a model that costs next to nothing
            small = [common.resaved(file, "JPEG", (32, 32)) for file in files]
            register_tiny(Registry(tiny := folder()))
            serving.on_a_cpu(tiny, small, baseline)
            scoring.on_a_cpu(tiny, small, folder(), seconds)


if __name__ == "__main__":
    main()
