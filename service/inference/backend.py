"""What a device must provide. All the rest runs alike on CPUs and GPUs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from cnnreg.errors import CnnregError, OverloadedError, UnavailableError
from cnnreg.service.inference.batcher import BatchTarget
from cnnreg.service.inference.batches import Array, ImageBatch, Mask
from cnnreg.service.inference.views import Ints, Size

# Decoded images, as an array of whatever the device cuts views from. An entry keeps its pixels alive.
Sources = Array


class OutOfMemoryError(OverloadedError):
    """The device has no room for this batch; a smaller one may fit."""


class DeviceFaultError(UnavailableError):
    """The device can't be trusted again in this process."""


class GraphFile(NamedTuple):
    path: Path
    digest: str  # the file's SHA-256
    crop: int  # a side that its input can have
    fixed_size: bool = False
    integer: bool = False


class Decoder(BatchTarget, Protocol):
    full_size: bool  # whether it keeps images at their own size, rather than at their canvases'

    def accepts(self, images: ImageBatch, pixels: Ints) -> Mask:
        """Which images suit it, given the pixels that Pillow would hold for each."""

    def decode(self, images: ImageBatch, canvases: Ints) -> tuple[Sources, dict[int, CnnregError]]:
        """Decode for views on these canvases, as a `Reducer` lists them. Errors are by position."""


class GraphRunner(BatchTarget, Protocol):
    """Runs one graph on batches of views of one size."""

    def run(self, sources: Sources, views: Ints, outputs: Sequence[str]) -> Sequence[Array]:
        """Cut each view from the source beside it, and return each output with a row for each view."""


class LoadedGraph(Protocol):
    """One graph on one device."""

    @property
    def outputs(self) -> Collection[str]:
        """The graph's, once it has a runner."""

    @property
    def size(self) -> int:
        """Bytes, of every copy of the graph that is loaded."""

    def runners(self, sizes: Collection[Size]) -> Mapping[Size, GraphRunner]:
        """A runner for each size, ready to run. All slow preparation happens here, not under traffic."""

    def runner_for_any_size(self) -> GraphRunner: ...

    def run_tensors(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> Sequence[Array]:
        """Run the graph as it is, on the caller's own tensors."""


class Capacity(NamedTuple):
    """How much work suits a device."""

    window: int  # images in flight that keep it busy
    pixels: int  # decoded pixels that it holds at once
    queue: int  # views that may wait for it
    parallel: int = 1  # batches that it works on side by side


class Backend(Protocol):
    description: str
    capacity: Capacity
    decode_threads: int
    network_threads: int

    @property
    def decoders(self) -> Sequence[Decoder]:
        """An image goes to the first that accepts it. The last accepts all."""

    def limit_memory(self, limit: int | None, make_room: Callable[[], bool]) -> int:
        """Take a limit in bytes for networks, or the device's usual one, and return how much graphs may have.

        Call it before any graph opens. `make_room` unloads an idle graph, and says whether there was one.
        """

    def open(self, graph: GraphFile) -> LoadedGraph: ...
