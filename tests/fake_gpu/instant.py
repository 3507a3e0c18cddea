"""A GPU that takes no time. Its logits are sure often enough that `adaptive` stops about as on photos."""

from functools import cache

import numpy as np

from cnnreg.service.inference.prepared import SOFTMAX
from cnnreg.service.inference.scores import softmax
from tests.fake_gpu import libraries

COMPUTES = False
SURE = 0.42
_ROWS = 4096
_random = np.random.default_rng(0)


def synchronize():
    pass


@cache
def _output(name, classes):
    logits = _random.normal(0, 1, (_ROWS, classes)).astype(np.float32)
    logits[_random.random(_ROWS) < SURE, 0] = 20
    return softmax(logits, 1) if name == SOFTMAX else logits


def _run(session, outputs, inputs):
    (rows,) = (len(batch) for batch in inputs.values())
    first, widths = (
        _random.integers(_ROWS - rows),
        {each.name: each.shape[1] for each in session.get_outputs()},
    )
    return [_output(name, widths[name])[first : first + rows] for name in outputs]


libraries.skip_decoding()
libraries.replace_provider(_run)
