"""Building small data sets, and reading them back as plain values."""

import io
from itertools import count
from pathlib import Path

from PIL import Image

from cnnreg.datasets import open_dataset

_shades = count()


def png():
    """A new image each time."""
    file = io.BytesIO()
    Image.new("RGB", (8, 8), tuple(next(_shades).to_bytes(3))).save(file, "PNG")
    return file.getvalue()


def write(root, *images, **files):
    for name, content in [*((name, png()) for name in images), *files.items()]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)


def read(path, root=None):
    """The data set as {split: "file=class file=class"}, and what the reader said."""
    said, root = [], root or path
    dataset = open_dataset(Path(path), said.append)
    splits = {
        split: " ".join(f"{each.source.removeprefix(f'{root}/')}={each.label}" for each in samples)
        for split, samples in vars(dataset).items()
        if samples
    }
    return splits, "\n".join(said)
