"""The CPU back end: Pillow for pixels, ONNX Runtime's CPU provider for networks."""

import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from cnnreg.errors import CnnregError
from cnnreg.images.crashes import watched
from cnnreg.images.memory import out_of_memory
from cnnreg.service.inference import prepared
from cnnreg.service.inference.backend import Capacity, GraphFile, GraphRunner, LoadedGraph, Sources
from cnnreg.service.inference.batches import DECODED, FILE, KIND, PIXELS, Array, ImageBatch, Mask
from cnnreg.service.inference.preprocessing import Canvases
from cnnreg.service.inference.sessions import CPU_PROVIDER, open_session
from cnnreg.service.inference.views import MIRROR, SIZE, Ints, Size

log = logging.getLogger(__name__)

# Larger batches keep other callers waiting. Whole images' also fall out of the cache.
CROP_BATCH_PIXELS, WHOLE_IMAGE_BATCH_PIXELS = 8 * 224 * 224, 2 * 224 * 224
MAX_BATCH = 64
# Up to this many pixels, handing an image to a thread costs more than decoding it, so thumbnails go together.
THUMBNAIL_PIXELS = 128 * 128
# Small photos go a few at a time, which shares the cost of a step and holds nobody up for long.
SMALL_PHOTO_PIXELS, SMALL_PHOTO_BATCH = 1_000_000, 4
# Larger images take long to decode, and leave one thread to the others.
PHOTO_PIXELS = 4_000_000
USUAL_GRAPH_BYTES = 2**32
_MOST_PIXELS = 512_000_000  # in the budget; one caller then holds about 0.5 GB, however many cores there are
_SMALLEST_TO_REWRITE = 2**18  # bytes; a smaller graph has no layers that would repay a process


class Cores:
    """Counts the threads at work inside its `with` blocks."""

    def __init__(self, count: int) -> None:
        self.count, self._busy = count, list[None]()

    @property
    def crowded(self) -> bool:
        return len(self._busy) >= self.count // 2

    @property
    def all_busy(self) -> bool:
        return len(self._busy) >= self.count

    def __enter__(self) -> None:
        self._busy.append(None)

    def __exit__(self, *_: object) -> None:
        self._busy.pop()


def _even_share(waiting: int, running: Sequence[int], threads: int) -> int:
    """One more thread's share of the waiting items, beside batches of these sizes."""
    return math.ceil(min(waiting / (threads - len(running)), (waiting + sum(running)) / threads))


class PillowDecoder:
    full_size = False

    def __init__(self, cores: Cores, most_pixels: float, capacity: int, depth: int) -> None:
        self._cores, self._most_pixels, self._capacity = cores, most_pixels, capacity
        self.depth = depth

    def accepts(self, images: ImageBatch, pixels: Ints) -> Mask:
        return pixels <= self._most_pixels

    def batch_size(self, waiting: int, running: Sequence[int], together: int = 1) -> int:
        return min(self._capacity, max(together, _even_share(waiting, running, self.depth)))

    def decode(self, images: ImageBatch, canvases: Ints) -> tuple[Sources, dict[int, CnnregError]]:
        sources, errors = np.empty(len(canvases), object), {}
        each = zip(images.data, images.headers.tolist(), canvases.tolist(), strict=True)
        with self._cores:
            for place, (data, header, sizes) in enumerate(each):
                try:
                    with watched(data) if _may_crash(header) else nullcontext():
                        sources[place] = Canvases(data if header[KIND] == PIXELS else bytes(data), sizes)
                except CnnregError as error:
                    errors[place] = error.with_traceback(None)
                    error.__context__ = None  # its frames hold the pixels
                except MemoryError:
                    errors[place] = out_of_memory()
        return sources, errors


def _may_crash(header: Sequence[int]) -> bool:
    """Watching a file costs a checksum, which ordinary JPEGs are spared."""
    return header[KIND] == FILE or (header[KIND] != PIXELS and header[DECODED] > PHOTO_PIXELS)


def pillow_decoders(cores: Cores) -> list[PillowDecoder]:
    """One for each class of size. Together they need one thread more than there are cores."""
    return [
        PillowDecoder(cores, THUMBNAIL_PIXELS, MAX_BATCH, depth=1),  # threads would fight for the interpreter
        PillowDecoder(cores, SMALL_PHOTO_PIXELS, SMALL_PHOTO_BATCH, cores.count),
        PillowDecoder(cores, PHOTO_PIXELS, 1, cores.count),
        PillowDecoder(cores, math.inf, 1, cores.count),
    ]


class CpuRunner:
    def __init__(self, network: CpuNetwork, capacity: int, depth: int) -> None:
        self._network, self._capacity, self.depth = network, capacity, depth

    def batch_size(self, waiting: int, running: Sequence[int], together: int = 1) -> int:
        """An even share. While every core has work, let it grow: a batch fetches the weights once."""
        if running and waiting < self._capacity and self._network.cores.all_busy:
            return 0
        return min(self._capacity, max(together, _even_share(waiting, running, self.depth)))

    def run(self, sources: Sources, views: Ints, outputs: Sequence[str]) -> Sequence[Array]:
        batch = np.empty((len(views), *views[0, SIZE], 3), np.uint8)
        for pixels, canvases, view in zip(batch, sources, views[:, MIRROR:].tolist(), strict=True):
            canvases.cut(view, pixels)
        # A share of several views means that the other cores have theirs.
        return self._network.run_tensors({"pixels": batch}, outputs, crowded=len(views) > 1)


class CpuNetwork:
    """Two sessions: one spreads a lone batch over all cores, and in the other each core runs its own."""

    def __init__(self, graph: GraphFile, cores: Cores, *, for_load: bool) -> None:
        self.cores, self.size = cores, graph.path.stat().st_size
        self._batch_pixels = CROP_BATCH_PIXELS if graph.fixed_size else WHOLE_IMAGE_BATCH_PIXELS
        self._spread = self._one_core = open_session(graph.path, CPU_PROVIDER, {}, cores.count)
        self.outputs: Collection[str] = [output.name for output in self._spread.get_outputs()]
        if for_load and ((rewritten := self._rewritten(graph)) or cores.count > 1):
            path, size = rewritten or (graph.path, self.size)
            self._one_core = open_session(path, CPU_PROVIDER, {}, 1, keep_memory=graph.fixed_size)
            self.size += size

    def runners(self, sizes: Collection[Size]) -> Mapping[Size, GraphRunner]:
        capacities = {size: min(MAX_BATCH, max(1, self._batch_pixels // size.area)) for size in sizes}
        return {size: CpuRunner(self, capacity, self.cores.count) for size, capacity in capacities.items()}

    def runner_for_any_size(self) -> GraphRunner:
        return CpuRunner(self, capacity=1, depth=1)

    def run_tensors(
        self, inputs: Mapping[str, Array], outputs: Sequence[str], *, crowded: bool = False
    ) -> Sequence[Array]:
        session = self._one_core if crowded or self.cores.crowded else self._spread
        with self.cores:
            return session.run(outputs, inputs)  # type: ignore[no-any-return]

    def _rewritten(self, graph: GraphFile) -> prepared.PreparedGraph | None:
        if self.size < _SMALLEST_TO_REWRITE:
            return None
        try:
            return prepared.get(graph, prepared.FOR_CPU)
        except CnnregError as error:
            log.warning("%s; it runs more slowly under load", error)
            return None


class CpuBackend:
    """Without `for_load`, graphs get no second session: they open sooner, and suit a few images."""

    def __init__(self, cores: int, *, for_load: bool = True) -> None:
        self.description = f"cpu ({cores} {'core' if cores == 1 else 'cores'})"
        pixels = min(64_000_000 * cores, _MOST_PIXELS)
        self.capacity = Capacity(window=128 * cores, pixels=pixels, queue=2048 * cores, parallel=cores)
        self.decode_threads, self.network_threads = cores + 1, cores
        self._cores, self._for_load = Cores(cores), for_load
        self.decoders = pillow_decoders(self._cores)

    def limit_memory(self, limit: int | None, make_room: Callable[[], bool]) -> int:
        return limit or USUAL_GRAPH_BYTES

    def open(self, graph: GraphFile) -> LoadedGraph:
        return CpuNetwork(graph, self._cores, for_load=self._for_load)
