"""Where in a photo a class scores."""

from statistics import median_low

import numpy as np

from cnnreg.errors import ConflictError
from cnnreg.explain.photos import Heat, Photo
from cnnreg.explain.windows import WindowClassifier
from cnnreg.service.inference.batches import Pixels
from cnnreg.service.inference.protocols import check_scales, takes_any_size
from cnnreg.service.requests.local import Loaded
from cnnreg.service.requests.operations import MapScores


def score_map(classifier: WindowClassifier, photo: Photo, index: int, scale: int | None = None) -> Heat:
    """The class's logit at each place: before the average pool if there is one, else of a sliding window.

    `scale` is the short side to look at.
    """
    version, manifest = classifier.version, classifier.version.manifest
    if manifest.score_grid is None or not takes_any_size(manifest):
        raise ConflictError(f"{version} takes only one input size, so it has no score map; use occlusion")
    steps = manifest.preprocessing
    usual = min(steps.resize_size)
    if manifest.class_grid:
        output, margin = "class_maps", 0
    else:
        # A window needs a larger photo to tell places apart, and a margin to reach the photo's edges.
        output, margin, usual = "score_map", steps.crop // 2, median_low(manifest.scales or [usual])
    scale = scale or usual
    check_scales([scale], manifest)

    pixels, operation = photo.at(scale, steps), MapScores(output=output)
    model = Loaded(classifier.engine, operation, [version], classifier.files)
    (scores,) = model.run(operation, [_framed(pixels, margin, classifier.grey)])
    values, first = scores.logits[index], scores.centre - margin
    ys, xs = (first + scores.stride * np.arange(cells, dtype=float) for cells in values.shape)
    return Heat(pixels, ys, xs, values)


def _framed(pixels: Pixels, margin: int, colour: Pixels) -> Pixels:
    height, width, _ = pixels.shape
    framed = np.full((height + 2 * margin, width + 2 * margin, 3), colour, np.uint8)
    framed[margin : margin + height, margin : margin + width] = pixels
    return framed
