"""How many decoded pixels the engine holds, and whose images may be decoded next."""

import math
import threading
from collections.abc import Callable

import numpy as np

from cnnreg.images.memory import usable_memory
from cnnreg.service.inference.batcher import Turn
from cnnreg.service.inference.batches import PIXEL_BYTES, Mask
from cnnreg.service.inference.views import Ints

# A caller that holds an image gets another only within this share of the budget. The rest is for newcomers.
READ_AHEAD_SHARE = 0.25
# No image counts for more than this share, so giants go one at a time but hold up nobody else.
LARGEST_SHARE = 0.6
# Of the memory that the process may use. With the largest image that is allowed, decoding takes 60% of it.
MEMORY_SHARE = 0.25


class Caller:
    """Whoever submits batches: a stream of images, or some `calls` that travel together."""

    def __init__(self, calls: int = 1) -> None:
        self.calls, self.decoding, self.running = calls, Turn(), Turn()
        self.pixels = 0


class PixelBudget:
    """Up to `limit` pixels, or as many as memory allows. `freed` is called when waiting images may fit."""

    def __init__(self, limit: int, freed: Callable[[], None]) -> None:
        self.limit = min(limit, int(MEMORY_SHARE * usable_memory()) // PIXEL_BYTES)
        self.held, self.freed = 0, freed
        self.lock = threading.Lock()


class Charges:
    """What the images of one batch hold of the budget. Those that are `done` hold nothing."""

    def __init__(self, budget: PixelBudget, caller: Caller, done: Mask) -> None:
        self._budget, self._caller, self._done = budget, caller, done
        self._pixels, self._most = np.zeros(len(done), np.int64), math.ceil(LARGEST_SHARE * budget.limit)

    def reserve(self, rows: Ints, pixels: Ints) -> int:
        """Charge for as many of the first images as fit, and return how many."""
        budget, each = self._budget, min(int(pixels.max()), self._most)
        with budget.lock:
            room = READ_AHEAD_SHARE * budget.limit
            ahead = math.ceil((room - budget.held) / each)
            if ahead < min(len(rows), room / 4 // each):  # or a full budget would let images in one by one
                ahead = 0
            owed = self._caller.calls - math.ceil(self._caller.pixels / each)
            count = max(0, min(len(rows), (budget.limit - budget.held) // each, max(ahead, owed)))
            self._set(rows[:count], pixels[:count])
        return count

    def reduce(self, rows: Ints, pixels: Ints | int) -> None:
        with self._budget.lock:
            self._set(rows, pixels)
        self._budget.freed()

    def _set(self, rows: Ints, pixels: Ints | int) -> None:
        charged = np.minimum(pixels, self._most) * ~self._done[rows]
        change = int((charged - self._pixels[rows]).sum())
        self._pixels[rows] = charged
        self._budget.held += change
        self._caller.pixels += change
