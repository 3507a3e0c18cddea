"""The test that a GPU's JPEG decoder must pass before it is used.

Nothing in a JPEG's header shows that its data was cut short and then given an end marker, and no decoder
promises what it makes of one. It may leave rows of an earlier image there. So it is tried on such files.
"""

import io
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from cnnreg.images import probe
from cnnreg.images.jpeg import END_OF_IMAGE
from cnnreg.service.inference.batches import ImageBatch, Mask

# Each side with its options. Above a megapixel, nvJPEG would read the Huffman codes by another method.
_SAMPLES: list[tuple[int, dict[str, Any]]] = [
    (256, {}),
    (256, {"subsampling": "4:4:4"}),
    (256, {"optimize": True}),
    (256, {"restart_marker_rows": 1}),
    (1040, {}),
]
_KEPT_SHARES = (0.4, 0.9)  # of a cut file's bytes

FindWhole = Callable[[ImageBatch], Mask]  # decodes, and says which images were whole


def fault(find_whole: FindWhole) -> str | None:
    """What the decoder does wrong, if anything."""
    if not find_whole(_batch(_files()))[0]:
        return "can't decode the commonest kind"
    for share in _KEPT_SHARES:
        if find_whole(_batch([file[: int(share * len(file))] + END_OF_IMAGE for file in _files()])).any():
            return "would not notice a truncated one"
    return None


def _batch(files: list[bytes]) -> ImageBatch:
    return ImageBatch.of(list(map(probe, files)))


@cache
def _files() -> list[bytes]:
    """Dark, so that no pixel of theirs is the grey of missing data."""
    colours, files = Image.fromarray(np.random.default_rng(0).integers(0, 100, (32, 32, 3), np.uint8)), []
    for side, options in _SAMPLES:
        colours.resize((side, side)).save(file := io.BytesIO(), "JPEG", **options)
        files.append(file.getvalue())
    return files
