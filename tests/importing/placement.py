"""Run with the empty CUDA: fails if the GPU leaves an operator of a version's graphs to the CPU."""

import logging
import sys

import cupy  # noqa: F401  # loads the stand-in
import numpy as np

from cnnreg import Classifier, Registry


class Warnings(logging.Handler):
    def emit(self, record):
        warnings.append(record.getMessage())


warnings = []
logging.getLogger().addHandler(Warnings(logging.WARNING))
registry, reference = Registry(sys.argv[1]), sys.argv[2]
for tta in ["center", "dense"] if registry.resolve(reference).manifest.score_grid else ["center"]:
    with Classifier(reference, registry=registry, device="cuda:0", tta=tta) as classifier:
        [record] = classifier.classify([np.zeros((300, 400, 3), np.uint8)])
    assert not record.error, record.error
assert not warnings, warnings
