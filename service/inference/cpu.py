"""The CPU back end: Pillow for pixels, ONNX Runtime's CPU provider for networks."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnreg.errors import CnnregError
from cnnreg.images import Header, read_image
from cnnreg.service.inference.backend import Decoder, Floats, Lane, Network, Order, Pixels
from cnnreg.service.inference.sessions import open_session
from cnnreg.service.inference.views import Size, View

Canvases = Mapping[Size, Pixels]

# Larger batches fall out of the cache, and keep other callers waiting.
BATCH_PIXELS = 6 * 224 * 224
MAX_BATCH = 64
OVERLAPS_BEFORE_SECOND_SESSION = 8
PROVIDER = "CPUExecutionProvider"


def resize_on_cpu(order: Order) -> Canvases | CnnregError:
    image, canvases = order
    if not isinstance(image, Header):
        return {size: _resized(image, size) for size in canvases}
    try:
        picture = read_image(image, order.largest_scale)
        return {size: picture.resized(size.width, size.height) for size in canvases}
    except CnnregError as error:
        return error


def _resized(pixels: Pixels, size: Size) -> Pixels:
    if pixels.shape[:2] == size:
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((size.width, size.height), Image.Resampling.BILINEAR))


def cut(canvases: Canvases, view: View) -> Pixels:
    window = canvases[view.canvas][
        view.top : view.top + view.size.height, view.left : view.left + view.size.width
    ]
    return window[:, ::-1] if view.mirror else window


class PillowDecoder:
    def __init__(self, threads: int) -> None:
        self.depth = threads

    def batch_size(self, waiting: int) -> int:
        return 1

    def full_size_pixels(self, order: Order) -> int:
        return 0

    def decode(self, orders: Sequence[Order]) -> Sequence[Any]:
        return [resize_on_cpu(order) for order in orders]


class CpuLane:
    def __init__(self, network: "CpuNetwork", capacity: int, depth: int) -> None:
        self._network, self._capacity, self.depth = network, capacity, depth

    def batch_size(self, waiting: int) -> int:
        return min(self._capacity, math.ceil(waiting / self.depth))

    def run(self, views: Sequence[tuple[Canvases, View]], outputs: Sequence[str]) -> Sequence[Floats]:
        pixels = np.stack([cut(canvases, view) for canvases, view in views])
        return self._network.run_tensors({"pixels": pixels}, outputs)


class CpuNetwork:
    """A lone batch is quickest spread over all cores. Under load, a core for each batch does more."""

    def __init__(self, graph: Path, cores: int) -> None:
        self._graph, self._cores = graph, cores
        self._spread = open_session(graph, PROVIDER, {}, cores)
        self._single: Any = None
        self._running: list[None] = []
        self._overlaps = itertools.count(1)
        self.outputs: Collection[str] = [output.name for output in self._spread.get_outputs()]

    def lanes(self, sizes: Collection[Size]) -> Mapping[Size, Lane]:
        capacities = {size: min(MAX_BATCH, max(1, BATCH_PIXELS // size.area)) for size in sizes}
        return {size: CpuLane(self, capacity, self._cores) for size, capacity in capacities.items()}

    def lane_for_any_size(self) -> Lane:
        return CpuLane(self, capacity=1, depth=1)

    def run_tensors(
        self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]
    ) -> Sequence[NDArray[Any]]:
        self._running.append(None)
        try:
            return self._session().run(outputs, inputs)  # type: ignore[no-any-return]
        finally:
            self._running.pop()

    def _session(self) -> Any:
        if len(self._running) == 1:
            return self._spread
        # It holds a second copy of the weights, so it waits until the load looks lasting.
        if next(self._overlaps) == OVERLAPS_BEFORE_SECOND_SESSION:
            with suppress(CnnregError):
                self._single = open_session(self._graph, PROVIDER, {}, 1)
        return self._single or self._spread


class CpuBackend:
    def __init__(self, cores: int) -> None:
        self.description = f"cpu ({cores} {'core' if cores == 1 else 'cores'})"
        self.decode_threads = self.network_threads = self._cores = cores
        self.window = 32 * cores
        self.pixel_budget = 64_000_000 * cores
        self._decoder = PillowDecoder(cores)

    def decoder_for(self, image: Header | Pixels) -> Decoder:
        return self._decoder

    def open(self, graph: Path, *, fixed_size: bool, integer: bool) -> Network:
        return CpuNetwork(graph, self._cores)
