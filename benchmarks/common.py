"""What the benchmarks share: their options, models, photos and tables."""

import io
import statistics
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image

from cnnreg.cli.models import open_registry_with
from tests.support import ROOT, SHARED_DATA, encode

TOOLS = ROOT / ".tools"

registry_option = click.option(
    "--registry", default=str(TOOLS / "benchmark-registry"), help="Filled as needed."
)
device_option = click.option("--device", default="auto")
images_option = click.option(
    "--images",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default=SHARED_DATA / "imagenet" / "images",
    help="A folder of JPEG photos.",
)
only_option = click.option("--only", default="", help="Run just the rows whose title holds this text.")


def exported(registry, *networks):
    return open_registry_with(str(registry), *networks)


def photos(folder, count=None):
    return [path.read_bytes() for path in sorted(folder.iterdir())[:count]]


def as_camera_file(photo):
    """Twelve megapixels, with enough sensor noise to weigh what a phone's files do: about 4 MB."""
    pixels = np.asarray(Image.open(io.BytesIO(photo)).convert("RGB").resize((4032, 3024)), np.int16)
    noise = np.random.default_rng(0).integers(-8, 9, (*pixels.shape[:2], 1), np.int16)
    return encode(Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)), "JPEG", quality=92)


def resaved(photo, format, size=None):
    image = Image.open(io.BytesIO(photo)).convert("RGB")
    return encode(image.resize(size) if size else image, format)


def seconds_of(action, repeats=1):
    def once():
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(repeats))


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells):
    text = (f"{cell:,.{2 if cell < 10 else 1}f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(text), "|", flush=True)


def verdict(met):
    return "met" if met else "**missed**"
