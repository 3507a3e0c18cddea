"""An ICC profile as a three-dimensional table, which the kernel can apply."""

import numpy as np
from PIL import Image

from cnnreg.images.colour import to_srgb
from cnnreg.service.inference.batches import Pixels

STEP = 5  # levels between entries, which divides 255
LEVELS = 255 // STEP + 1


def colour_table(profile: bytes, *, grey: bool) -> Pixels | None:
    """sRGB for each [red, green, blue] of the table. None if the profile would change nothing on a CPU."""
    mode = "L" if grey else "RGB"
    if (convert := to_srgb(profile, mode)) is None:
        return None
    colours = np.moveaxis(STEP * np.indices((LEVELS,) * 3, np.uint8), 0, -1)
    chart = Image.fromarray(colours.reshape(LEVELS, -1, 3)).convert(mode)
    return np.asarray(convert(chart)).reshape(colours.shape)
