"""The pixels that a version's graphs are calibrated and compared on."""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, groupby

import numpy as np
from numpy.typing import NDArray

from cnnreg.datasets import Sample
from cnnreg.errors import InputError
from cnnreg.images import Header, probe
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, Manifest
from cnnreg.service.inference import protocols, views
from cnnreg.service.inference.preprocessing import Canvases, centre_input

Pixels = NDArray[np.uint8]
Inputs = dict[str, Pixels]  # one image, as each graph takes it, by the graph's file name

# Calibration holds every tensor of a batch at once.
_BATCH_PIXELS = 224 * 224


def distinct_inputs(
    samples: Sequence[Sample], manifest: Manifest, remark: Callable[[str], None]
) -> Iterator[Inputs]:
    """Centre crops and whole images, in a fixed shuffled order.

    Repeats are left out, since an image that calibrated the copy can't judge it.
    """
    seen = set()
    for sample in random.Random(0).sample(samples, len(samples)):
        try:
            header = probe(sample.read())
            inputs = {CLASSIFIER: centre_input(header, manifest.preprocessing)}
            if CONVOLUTIONAL in manifest.files:
                inputs[CONVOLUTIONAL] = _whole(header, manifest)
        except InputError as error:
            remark(f"Skipped {sample.source}: {error}")
            continue
        if (digest := hashlib.sha256(inputs[CLASSIFIER].data).digest()) not in seen:
            seen.add(digest)
            yield inputs


def batches(images: Iterable[Pixels]) -> Iterator[Pixels]:
    """Neighbours of one shape, stacked."""
    for (height, width, _), alike in groupby(images, np.shape):
        yield from map(np.stack, batched(alike, max(_BATCH_PIXELS // (height * width), 1), strict=False))


def _whole(header: Header, manifest: Manifest) -> Pixels:
    """The first view of `dense`."""
    (dense,) = protocols.choose("dense", manifest).passes
    view = dense.views(np.array([(header.height, header.width)]))[0, 0]
    pixels = np.empty((*view[views.SIZE], 3), np.uint8)
    Canvases(header, [view[views.STYLED_CANVAS].tolist()]).cut(view[views.MIRROR :].tolist(), pixels)
    return pixels
