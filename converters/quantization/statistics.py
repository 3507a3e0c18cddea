"""What calibration remembers of a tensor. Neither summary grows with the number of images."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# A float's upper 16 bits sort it into bins under 1% wide, with no need to know the range beforehand.
_BINS = 2**16
_CANDIDATE_CLIPS = np.linspace(1 / 128, 1, 128)
_LEVELS = 255
# Past this, as at the first dense layer of VGG, a covariance matrix is too large to keep or to estimate.
MOST_CORRELATED_CHANNELS = 2048


class Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)

    def add(self, values: Floats) -> None:
        counts = np.bincount(values.ravel().view(np.uint32) >> 16)
        used = counts.nonzero()  # few are, and memory that is never written costs nothing
        self._counts[used] += counts[used]

    def best_range(self) -> tuple[np.float32, np.float32]:
        """The range whose 8-bit grid has the least squared error: wider rounds more, narrower clips more."""
        bins = self._counts.nonzero()[0].astype(np.uint32)
        bins = bins[bins & 0x7FFF != 0]  # zero is always on the grid
        counts, values = self._counts[bins], (bins << 16 | 0x8000).view(np.float32).astype(float)
        lows = values.min(initial=0) * _CANDIDATE_CLIPS[:, None]
        highs = values.max(initial=0) * _CANDIDATE_CLIPS[:, None]
        below, above = (np.maximum(excess, 0) ** 2 @ counts for excess in (lows - values, values - highs))
        rounding = counts.sum() * ((highs.T - lows) / _LEVELS) ** 2 / 12
        loss = below[:, None] + above + rounding
        low, high = np.unravel_index(loss.argmin(), loss.shape)
        return np.float32(lows[low, 0]), np.float32(highs[high, 0])


class Moments:
    """How a layer's input varies: from channel to channel, and from place to place."""

    def __init__(self) -> None:
        self._count = 0
        self._sums: Floats = np.zeros((), np.float32)
        self._products: Floats = np.zeros((), np.float32)
        self._neighbours = self._squares = 0.0

    def add(self, batch: Floats) -> None:
        """Of [images, channels] or [images, channels, y, x]."""
        channels = batch.shape[1]
        samples = batch.swapaxes(0, 1).reshape(channels, -1)
        self._count += samples.shape[1]
        self._sums = self._sums + samples.sum(axis=1)
        if channels <= MOST_CORRELATED_CHANNELS:
            self._products = self._products + samples @ samples.T
        if batch.ndim == 4:
            centred = batch - samples.mean(axis=1)[:, None, None]
            self._neighbours += float(np.einsum("ncyx,ncyx", centred[..., 1:], centred[..., :-1]))
            self._squares += float(np.vdot(centred, centred))

    @property
    def mean(self) -> Floats:
        return self._sums / np.float32(self._count)

    @property
    def covariance(self) -> Floats | None:
        if self._products.ndim == 0:
            return None
        return self._products / np.float32(self._count) - self.mean[:, None] * self.mean

    @property
    def smoothness(self) -> float:
        """The correlation of neighbouring places."""
        return self._neighbours / self._squares if self._squares else 0.0
