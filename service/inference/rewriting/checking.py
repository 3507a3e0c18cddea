"""Checking a rewritten graph. Rewriting relies on inferred sizes, which an imported graph may get wrong."""

from pathlib import Path
from typing import Any

import numpy as np

from cnnreg.service.inference.batches import Array
from cnnreg.service.inference.sessions import CPU_PROVIDER, open_session

_TYPES = {"uint8": np.uint8, "float16": np.float16, "float": np.float32, "double": np.float64}


def same_answers(plain: Path, rewritten: Path, side: int) -> bool:
    """Whether both give the same outputs on noise, which has this `side` where the graph leaves it free."""
    try:
        old, new = (open_session(graph, CPU_PROVIDER, {}, 1) for graph in (plain, rewritten))
        noise = {each.name: _noise(each, side) for each in old.get_inputs()}
        return all(map(_equal_but_for_rounding, new.run(None, noise), old.run(None, noise), strict=True))
    except MemoryError:
        raise
    except Exception:
        return False


def _noise(given: Any, side: int) -> Array:
    shape = [size if isinstance(size, int) else side if axis else 2 for axis, size in enumerate(given.shape)]
    dtype = _TYPES[given.type.removeprefix("tensor(").removesuffix(")")]
    return np.random.default_rng(0).uniform(0, 256 if dtype is np.uint8 else 1, shape).astype(dtype)


def _equal_but_for_rounding(new: Array, old: Array) -> bool:
    if old.dtype.kind != "f" or new.shape != old.shape:
        return np.array_equal(new, old)
    return np.allclose(new, old, rtol=0, atol=1e-4 * np.abs(old).max(initial=0))
