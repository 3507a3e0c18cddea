"""Score maps: a graph's scores at every position of a whole image, at that image's exact size."""

from collections.abc import Sequence

import numpy as np

from cnnreg.errors import InputError, UsageError
from cnnreg.records import ScoreMap
from cnnreg.registry import Version
from cnnreg.registry.manifest import CONVOLUTIONAL
from cnnreg.service.inference import protocols, views
from cnnreg.service.inference.batches import Array
from cnnreg.service.inference.engine import Engine, Files
from cnnreg.service.inference.gathering import Gathering
from cnnreg.service.inference.scores import check_finite
from cnnreg.service.inference.views import Ints, Size

MAX_MAP_PIXELS = 2048 * 2048


class MapModel:
    """A version, loaded to run on whole images."""

    method, views = "map", 1

    def __init__(self, engine: Engine, version: Version, files: Files) -> None:
        if not protocols.takes_any_size(version.manifest):
            raise UsageError(f"{version} takes only one input size, so it has no score map")
        self.version, self.labels = version, version.manifest.labels
        self.networks = [engine.network(version, CONVOLUTIONAL, files)]
        self._runners = {Size(0, 0): self.networks[0].runner_for_any_size()}

    def reducer(self, sizes: Ints, scale: int | None, top: int, output: str) -> Gathering:
        manifest = self.version.manifest
        if scale is not None:
            protocols.check_scales([scale], manifest)
            sizes = views.resized(views.as_seen(sizes, manifest.preprocessing), scale)
        stated = manifest.class_grid if output == "class_maps" else manifest.score_grid
        assert stated is not None
        grid = manifest.aligned(stated)

        def finish(row: int, _: Ints, outputs: list[Sequence[Array]]) -> ScoreMap:
            ((logits,),), (height, width) = outputs, sizes[row].tolist()
            check_finite(logits)
            classes = np.argsort(-logits.mean((1, 2)), kind="stable")[:top] if top else np.arange(len(logits))
            return ScoreMap(
                model=str(self.version),
                image_height=height,
                image_width=width,
                stride=grid.stride,
                centre=grid.centre,
                classes=classes.tolist(),
                logits=logits[classes],
                untrained=not manifest.trained,
            )

        table = views.whole(sizes)
        table[..., views.STYLE] = views.style_of(manifest.preprocessing)
        gathering = Gathering(str(self.version), self._runners, (output,), table, finish)
        for row, (height, width) in enumerate(sizes.tolist()):
            seen, least = f"at {width}×{height} pixels the image is too", manifest.preprocessing.crop
            if min(height, width) < least:
                gathering.refused[row] = InputError(
                    f"{seen} small for a map; give a scale of at least {least}"
                )
            elif height * width > MAX_MAP_PIXELS:
                advice = f"({MAX_MAP_PIXELS:,} at most); give a smaller scale"
                gathering.refused[row] = InputError(f"{seen} large for a map {advice}")
        return gathering
