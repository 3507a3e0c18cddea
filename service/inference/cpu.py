"""The CPU back end: Pillow for pixels, ONNX Runtime's CPU provider for networks."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnreg.errors import CnnregError
from cnnreg.images import Header, read_image
from cnnreg.service.inference.backend import Decoder, Floats, Lane, Network, Order, Pixels
from cnnreg.service.inference.cpu_sessions import Cores, Sessions
from cnnreg.service.inference.views import Size, View

Canvases = Mapping[Size, Pixels]

# Larger batches keep other callers waiting. Whole images' also fall out of the cache.
CROP_BATCH_PIXELS, WHOLE_IMAGE_BATCH_PIXELS = 8 * 224 * 224, 2 * 224 * 224
MAX_BATCH = 64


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
    def __init__(self, cores: Cores) -> None:
        self._cores, self.depth = cores, cores.count

    def batch_size(self, waiting: int, running: Sequence[int]) -> int:
        return 1

    def full_size_pixels(self, order: Order) -> int:
        return 0

    def decode(self, orders: Sequence[Order]) -> Sequence[Any]:
        with self._cores:
            return [resize_on_cpu(order) for order in orders]


class CpuLane:
    def __init__(self, network: "CpuNetwork", capacity: int, depth: int) -> None:
        self._network, self._capacity, self.depth = network, capacity, depth

    def batch_size(self, waiting: int, running: Sequence[int]) -> int:
        """An even share. While every core has work, let it grow: a batch fetches the weights once."""
        if running and waiting < self._capacity and self._network.cores.all_busy:
            return 0
        shares = waiting / (self.depth - len(running)), (waiting + sum(running)) / self.depth
        return min(self._capacity, math.ceil(min(shares)))

    def run(self, views: Sequence[tuple[Canvases, View]], outputs: Sequence[str]) -> Sequence[Floats]:
        pixels = np.stack([cut(canvases, view) for canvases, view in views])
        # A share of several views means that the other cores have theirs.
        return self._network.sessions.run(outputs, {"pixels": pixels}, crowded=len(views) > 1)


class CpuNetwork:
    def __init__(self, graph: Path, cores: Cores, *, fixed_size: bool) -> None:
        self.sessions, self.cores = Sessions(graph, cores, fixed_size=fixed_size), cores
        self._batch_pixels = CROP_BATCH_PIXELS if fixed_size else WHOLE_IMAGE_BATCH_PIXELS
        self.outputs: Collection[str] = [output.name for output in self.sessions.spread.get_outputs()]

    def lanes(self, sizes: Collection[Size]) -> Mapping[Size, Lane]:
        capacities = {size: min(MAX_BATCH, max(1, self._batch_pixels // size.area)) for size in sizes}
        return {size: CpuLane(self, capacity, self.cores.count) for size, capacity in capacities.items()}

    def lane_for_any_size(self) -> Lane:
        return CpuLane(self, capacity=1, depth=1)

    def run_tensors(
        self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]
    ) -> Sequence[NDArray[Any]]:
        return self.sessions.run(outputs, inputs)


class CpuBackend:
    def __init__(self, cores: int) -> None:
        self.description = f"cpu ({cores} {'core' if cores == 1 else 'cores'})"
        self.decode_threads = self.network_threads = cores
        self.window = 32 * cores
        self.pixel_budget = 64_000_000 * cores
        self._cores = Cores(cores)
        self._decoder = PillowDecoder(self._cores)

    def decoder_for(self, image: Header | Pixels) -> Decoder:
        return self._decoder

    def open(self, graph: Path, *, fixed_size: bool, integer: bool) -> Network:
        return CpuNetwork(graph, self._cores, fixed_size=fixed_size)
