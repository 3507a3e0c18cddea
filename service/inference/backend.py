"""What a device must provide. All the rest runs alike on CPUs and GPUs."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cnnreg.errors import CnnregError, OverloadedError, UnavailableError
from cnnreg.images import Header
from cnnreg.service.inference.batcher import Station
from cnnreg.service.inference.views import Size, View

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
# A decoded image, in whatever form the device cuts views from.
Source = Any


class OutOfMemoryError(OverloadedError):
    """The device has no room for this batch; a smaller one may fit."""


class DeviceFaultError(UnavailableError):
    """The device can't be trusted again in this process."""


class Order(NamedTuple):
    """An image, encoded or as upright pixels, and the sizes that its views are cut from."""

    image: Header | Pixels
    canvases: Collection[Size]

    @property
    def largest_scale(self) -> int:
        return max(min(canvas) for canvas in self.canvases)


class Decoder(Station, Protocol):
    def full_size_pixels(self, order: Order) -> int:
        """What it holds if it can't decode at reduced size, else zero."""

    def decode(self, orders: Sequence[Order]) -> Sequence[Source | CnnregError]: ...


class Lane(Station, Protocol):
    """Runs one graph on batches of views of one size."""

    def run(self, views: Sequence[tuple[Source, View]], outputs: Sequence[str]) -> Sequence[Floats]: ...


class Network(Protocol):
    """One graph on one device."""

    outputs: Collection[str]

    def lanes(self, sizes: Collection[Size]) -> Mapping[Size, Lane]:
        """A lane for each size, ready to run. All slow preparation happens here, not under traffic."""

    def lane_for_any_size(self) -> Lane: ...

    def run_tensors(
        self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]
    ) -> Sequence[NDArray[Any]]:
        """Run the graph as it is, on the caller's own tensors."""


class Backend(Protocol):
    description: str
    decode_threads: int
    network_threads: int
    window: int  # images in flight that keep the device busy
    pixel_budget: int  # decoded pixels held at once

    def decoder_for(self, image: Header | Pixels) -> Decoder: ...

    def open(self, graph: Path, *, fixed_size: bool, integer: bool) -> Network: ...
