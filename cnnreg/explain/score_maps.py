"""Where in a photo a class scores."""

from statistics import median_low

import numpy as np

from cnnreg.errors import ConflictError
from cnnreg.explain.judge import Judge
from cnnreg.explain.photos import Heat, Photo
from cnnreg.registry.manifest import CONVOLUTIONAL
from cnnreg.service.inference.batches import Pixels
from cnnreg.service.inference.protocols import check_scales
from cnnreg.service.requests.local import Loaded
from cnnreg.service.requests.operations import MapScores


def score_map(judge: Judge, photo: Photo, index: int, scale: int | None = None) -> Heat:
    """The class's logit at each place: before the average pool if there is one, else of a sliding window.

    `scale` is the short side to look at.
    """
    version, manifest = judge.version, judge.version.manifest
    if manifest.score_grid is None or CONVOLUTIONAL not in manifest.files:
        raise ConflictError(f"{version} takes only one input size, so it has no score map; use occlusion")
    usual = manifest.preprocessing.resize
    if manifest.class_grid:
        output, margin = "class_maps", 0
    else:
        # A window needs a larger photo to tell places apart, and a margin to reach the photo's edges.
        output, margin, usual = "score_map", judge.crop // 2, median_low(manifest.scales or [usual])
    scale = scale or usual
    check_scales([scale], manifest)

    pixels, operation = photo.at(scale), MapScores(output=output)
    model = Loaded(judge.engine, operation, [version], judge.files)
    (scores,) = model.run(operation, [_framed(pixels, margin, judge.grey)])
    values, first = scores.logits[index], scores.centre - margin
    ys, xs = (first + scores.stride * np.arange(cells, dtype=float) for cells in values.shape)
    return Heat(pixels, ys, xs, values)


def _framed(pixels: Pixels, margin: int, colour: Pixels) -> Pixels:
    height, width, _ = pixels.shape
    framed = np.full((height + 2 * margin, width + 2 * margin, 3), colour, np.uint8)
    framed[margin : margin + height, margin : margin + width] = pixels
    return framed
