"""Which images a version has been trained on, so that evaluation can leave them out."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from cnnreg.registry import Registry, Version

SEEN = "training-images.npy"  # sorted `Sample.digest()`s, the ancestors' included


def save_seen(digests: Iterable[int], path: Path) -> None:
    np.save(path, np.unique(np.fromiter(digests, "<u8")))


def seen_by(registry: Registry, version: Version) -> set[int]:
    """Empty for weights trained elsewhere."""
    return set(np.load(registry.file(version, SEEN)).tolist()) if SEEN in version.manifest.files else set()
