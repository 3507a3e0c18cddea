"""How `cnnreg score` scales: with the number of images, with the length of a list, and on slow S3.

The first two use the tests' tiny network, so that the job's own cost isn't hidden by a model's.
"""

import json
import os
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import click
import psutil

from benchmarks import common
from cnnreg.registry import Registry
from tests.batch.proxy import Proxy
from tests.servers import S3Server
from tests.support import CNNREG, encode, picture, register_tiny

ADDED_LATENCY = 0.05


class Run(NamedTuple):
    summary: dict | None  # None if it was stopped
    first_part: float  # seconds after the command began
    peak_megabytes: float

    @property
    def rate(self):
        return self.summary["scored"] / self.summary["seconds"]


def run(folder, reference, source, *options, output="out.parquet", seconds=None, environment=None):
    command = [*CNNREG, "score", reference, source, "-o", output, "--json", *map(str, options)]
    began, first_part, peak = time.monotonic(), None, 0
    settings = {"cwd": folder, "env": os.environ | (environment or {}), "stderr": subprocess.DEVNULL}
    with psutil.Popen(command, stdout=subprocess.PIPE, **settings) as process:
        while process.poll() is None:
            peak, elapsed = max(peak, process.memory_info().rss), time.monotonic() - began
            if first_part is None and any(folder.glob(f".{output}.cnnreg/work/*/*.part")):
                first_part = elapsed
            if seconds and elapsed > seconds:
                process.kill()
                return Run(None, first_part, peak / 1e6)
            time.sleep(0.05)
        if process.returncode:
            raise click.ClickException(f"{' '.join(command)} exited with {process.returncode}")
        return Run(json.loads(process.stdout.read()), first_part, peak / 1e6)


def thumbnails(folder, count):
    """All in one folder, which is the hardest case for memory."""
    images = [encode(picture(40, 40, seed), "JPEG") for seed in range(100)]
    folder.mkdir()
    for number in range(count):
        (folder / f"{number:08}.jpg").write_bytes(images[number % 100])


def scale(folder, tiny, small):
    common.print_header("Images", "µs an image", "Peak MB", "`--update`, µs a row", "Peak MB")
    thumbnails(folder / "few", 100)
    start_up = min(run(folder, "tiny", "few", *tiny, "--overwrite").summary["seconds"] for _ in range(2))
    results = []
    for count in (small, 10 * small):
        thumbnails(folder / str(count), count)
        scored = run(folder, "tiny", str(count), *tiny, "--overwrite")
        updated = run(folder, "tiny", str(count), *tiny, "--update")
        each, update_each = (1e6 * (r.summary["seconds"] - start_up) / count for r in (scored, updated))
        common.print_row(f"{count:,}", each, scored.peak_megabytes, update_each, updated.peak_megabytes)
        results.append((each, scored.peak_megabytes))
    time_growth, memory_growth = (after / before - 1 for before, after in zip(*results, strict=True))
    print(f"\nTime an image: {time_growth:+.0%}, {common.verdict(time_growth <= 0.1)}.", end=" ")
    print(f"Peak memory: {memory_growth:+.0%}, {common.verdict(memory_growth <= 0.2)}.")


def long_list(folder, tiny, paths, seconds):
    thumbnails(folder / "listed", 1000)
    common.print_header("Paths in the list", "First part after, s", f"Peak MB in the first {seconds} s")
    for count in (paths // 100, paths):
        with (folder / "list.txt").open("w") as file:
            file.writelines(f"listed/{number % 1000:08}.jpg\n" for number in range(count))
        begun = run(folder, "tiny", "list.txt", *tiny, output=f"{count}.parquet", seconds=seconds)
        common.print_row(f"{count:,}", begun.first_part, begun.peak_megabytes)


def slow_s3(folder, registry, images, count):
    common.exported(registry, "resnet50").close()
    photos = common.photos(images)
    files = {f"photos/{number:05}.jpg": photos[number % len(photos)] for number in range(count)}
    (folder / "photos").mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    (folder / "s3").mkdir()
    server = S3Server(folder / "s3")
    os.environ.update(server.environment)
    server.start()
    try:
        bucket, options = server.new_bucket(), ["--tta", "center", "--registry", registry, "--overwrite"]
        local = run(folder, "resnet50", "photos", *options)
        server.filesystem().pipe(
            {f"{bucket}/{name}": content for name, content in files.items()}, batch_size=8
        )
        with Proxy(server.endpoint, delay=ADDED_LATENCY) as proxy:
            through = {"AWS_ENDPOINT_URL_S3": proxy.endpoint}
            remote = run(folder, "resnet50", f"{bucket}/photos", *options, environment=through)
    finally:
        server.stop()
    share = remote.rate / local.rate
    common.print_header("ResNet-50, `center`", "Local, images/s", "S3 with 50 ms added", "Share")
    common.print_row(
        f"{count:,} photos", local.rate, remote.rate, f"{share:.0%}, {common.verdict(share >= 0.8)}"
    )


@click.command()
@common.registry_option
@common.images_option
@common.only_option
@click.option("--quick", is_flag=True, help="A tenth of the size, to check that it works.")
def main(registry, images, only, quick):
    """The rows are scale, list and s3."""
    share = 10 if quick else 1
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with closing(Registry(folder / "registry")) as scratch:
            register_tiny(scratch)
        tiny = ["--registry", folder / "registry"]
        if only in "scale":
            scale(folder, tiny, 20_000 // share)
        if only in "list":
            long_list(folder, tiny, 5_000_000 // share, seconds=15)
        if only in "s3":
            slow_s3(folder, Path(registry).resolve(), images, 600 // share)


if __name__ == "__main__":
    main()
