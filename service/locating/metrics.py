"""How well boxes match the truth, as ILSVRC and PASCAL VOC count it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cnnreg.records import Box
from cnnreg.service.locating.boxes import Reals, overlap

MIN_OVERLAP = 0.5


class ImageBoxes(NamedTuple):
    """One image's true objects, and the boxes found in it, best first."""

    classes: Sequence[int]
    truth: Reals
    boxes: Sequence[Box]

    def match(self, box: Box) -> int | None:
        """The true object of its class that the box overlaps most, if enough."""
        overlaps = overlap(np.array(box.box), self.truth) * np.equal(self.classes, box.index)
        return int(overlaps.argmax()) if overlaps.max(initial=0) >= MIN_OVERLAP else None

    def located(self, guesses: int) -> bool:
        return any(self.match(box) is not None for box in self.boxes[:guesses])


def average_precisions(trials: Sequence[ImageBoxes]) -> dict[int, float]:
    """For each class that has true objects. An object's second box counts as a false one."""
    objects = Counter(label for trial in trials for label in trial.classes)
    verdicts = defaultdict(list)
    for trial in trials:
        claimed: set[int | None] = {None}
        for box in trial.boxes:
            match = trial.match(box)
            verdicts[box.index].append((-box.probability, match not in claimed))
            claimed.add(match)
    result = {}
    for label, count in sorted(objects.items()):
        # Among equally confident boxes the false ones come first, so that the order of images can't help.
        right = np.array([verdict for _, verdict in sorted(verdicts[label])], bool)
        precision = right.cumsum() / np.arange(1, len(right) + 1)
        best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
        result[label] = float(best_from_here[right].sum() / count)
    return result
