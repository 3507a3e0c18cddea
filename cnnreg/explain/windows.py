"""Classifying all of a photo, with nothing but the fixed-size graph that every version has."""

import math
from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np

from cnnreg.datasets import Sample, match_classes
from cnnreg.errors import ConflictError, InputError, UsageError, listing
from cnnreg.explain.photos import Photo
from cnnreg.registry import Version
from cnnreg.registry.manifest import Manifest
from cnnreg.service.inference.batches import Floats, Pixels
from cnnreg.service.inference.engine import Engine, Files
from cnnreg.service.inference.preprocessing import centre_input
from cnnreg.service.inference.views import uncropped
from cnnreg.service.requests.local import Loaded
from cnnreg.service.requests.operations import Classify

Window = tuple[slice, slice]
_AS_CROPPED = Classify(probabilities=True, cropped=True)


class WindowClassifier:
    """Windows of the crop's size cover the photo. As in OverFeat, a class has its highest probability in any.

    So an object at the end of a panorama counts as much as one in the middle.
    """

    def __init__(self, engine: Engine, version: Version, files: Files) -> None:
        self.engine, self.version, self.files = engine, version, files
        if not version.manifest.labels:
            raise ConflictError(f"{version} is a backbone without classes, so it has no answer to explain")
        self.preprocessing = version.manifest.preprocessing
        self._model = Loaded(engine, _AS_CROPPED, [version], files)

    @property
    def grey(self) -> Pixels:
        """The colour that tells the network least: the mean that it subtracts, if it has one."""
        mean = np.array(self.preprocessing.mean)
        return np.asarray(np.round(255 * (mean if mean.any() else mean + 0.5).clip(0, 1)), np.uint8)

    def windows(self, pixels: Pixels) -> list[Window]:
        """From end to end, each overlapping the next by half or more."""

        def spans(length: int, side: int) -> list[slice]:
            room = max(0, length - side)
            starts = np.linspace(0, room, math.ceil(2 * room / side) + 1)
            return [slice(round(start), round(start) + side) for start in starts]

        down, across = map(spans, pixels.shape[:2], self.preprocessing.crop_size, strict=True)
        return [(rows, columns) for rows in down for columns in across]

    def classify(self, crops: Sequence[Pixels]) -> Floats:
        """[crops, classes] probabilities. The engine batches them."""
        if self.preprocessing.fit == "pad":
            crops = [centre_input(crop, uncropped(self.preprocessing)) for crop in crops]
        return np.array([each.probabilities for each in self._model.run(_AS_CROPPED, crops)])

    def probabilities(self, photo: Photo) -> Floats:
        pixels = photo.fitted(self.preprocessing)
        highest: Floats = self.classify([pixels[window] for window in self.windows(pixels)]).max(axis=0)
        return highest


def find_class(manifest: Manifest, name: str) -> int:
    """By its label, synset id or index."""
    try:
        return match_classes([Sample("", name)], manifest.labels, manifest.synsets)[0]
    except InputError:
        wanted, labels = name.casefold(), [label.casefold() for label in manifest.labels]
        similar = get_close_matches(wanted, labels, cutoff=0.8)
        near = [at for at, label in enumerate(labels) if wanted in label.split() or label in similar]
        choices = listing((f"{manifest.labels[at]!r} ({at})" for at in near or range(len(labels))), 10)
        raise UsageError(
            f"{name!r} doesn't name one class; give a label or index, such as {choices}"
        ) from None
