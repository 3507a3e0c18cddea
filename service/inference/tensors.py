"""Running an imported graph unchanged, on the caller's own tensors.

Their rows are batched like views, and so share the engine's turns and cancelling.
"""

import math
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from cnnreg.errors import CnnregError, InputError, UsageError, first_line, listing
from cnnreg.limits import check_image_count
from cnnreg.registry import Version
from cnnreg.registry.manifest import ORIGINAL
from cnnreg.service.inference import views
from cnnreg.service.inference.backend import LoadedGraph, Sources
from cnnreg.service.inference.batches import Array
from cnnreg.service.inference.engine import Engine, Files
from cnnreg.service.inference.gathering import Gathering
from cnnreg.service.inference.maps import MAX_MAP_PIXELS
from cnnreg.service.inference.signatures import FREE, TensorSpec, own_signature
from cnnreg.service.inference.views import TOP, Ints, Size

MAX_BATCH = 16
MAX_OUTPUT_BYTES = 256 * 2**20
# Such input is no image but perf_analyzer's random bits, which must be answered, if only with NaN.
_WILD = 1e4
_NOT_FINITE = "the model's scores for this input are not finite"


class _TensorRunner:
    """A view's source is a tensor. The view is its row TOP, or all of it if the runner isn't `by_row`."""

    def __init__(self, network: LoadedGraph, name: str, capacity: int, depth: int, *, by_row: bool) -> None:
        self._network, self._name, self._by_row = network, name, by_row
        self._capacity, self.depth = capacity if by_row else 1, depth

    def batch_size(self, waiting: int, running: Sequence[int], together: int = 1) -> int:
        """A power of two, as a GPU keeps plans for only a few shapes."""
        return min(self._capacity, 1 << (math.ceil(waiting / self.depth).bit_length() - 1))

    def run(self, sources: Sources, views: Ints, outputs: Sequence[str]) -> Sequence[Array]:
        rows = zip(sources, views[:, TOP].tolist(), strict=True)
        pieces = [tensor[row : row + 1] if self._by_row else tensor for tensor, row in rows]
        results = self.run_tensor(np.concatenate(pieces), outputs)
        # Each piece keeps the output's first axis.
        return [result[:, None] if len(pieces) > 1 else result[None] for result in results]

    def run_tensor(self, tensor: Array, outputs: Sequence[str]) -> Sequence[Array]:
        try:
            return self._network.run_tensors({self._name: tensor}, outputs)
        except CnnregError:
            raise
        except Exception as error:  # a graph may declare sizes free that are not
            raise InputError(f"the graph can't run on {list(tensor.shape)}: {first_line(error)}") from error


class TensorModel:
    """An imported version's own graph, loaded and warm."""

    method, views = "tensor", 1

    def __init__(self, engine: Engine, version: Version, files: Files) -> None:
        if not (signature := own_signature(version.manifest)):
            raise UsageError(f"{version} was not imported, so it has no tensors of its own")
        self.version, self.labels, self.signature = version, version.manifest.labels, signature
        self.networks = [network := engine.network(version, ORIGINAL, files)]
        (self.input,), crop = signature.inputs, Size(*version.manifest.preprocessing.crop_size)
        self._usual_size, self._depth = crop, 1 if signature.channels == "grey" else 3
        self._alone = _TensorRunner(network, self.input.name, 1, 1, by_row=False)

        rows, names = max(self.input.shape[0], 1), [output.name for output in signature.outputs]
        first, second = self._noise(rows, brightness=0.5), self._noise(rows, brightness=1)
        results = self._alone.run_tensor(first, names)
        self._bytes_per_pixel = {
            name: result.nbytes / (rows * crop.area) for name, result in zip(names, results, strict=True)
        }
        self._divisible = signature.has_batch_axis and self._rows_are_independent(
            first, second, names, results
        )
        threads = engine.backend.network_threads
        self._usual = _TensorRunner(network, self.input.name, MAX_BATCH, threads, by_row=self._divisible)
        self._alone = _TensorRunner(network, self.input.name, 1, 1, by_row=self._divisible)

    def reducer(self, name: str, tensor: Array, outputs: tuple[str, ...]) -> Gathering:
        """Its value is each of the outputs by name; by default, all that the graph has."""
        outputs = outputs or tuple(self._bytes_per_pixel)
        self._check(name, tensor, outputs)
        size, pieces = Size(*self._as_nhwc(tensor).shape[1:3]), len(tensor) if self._divisible else 1
        table = views.whole(np.array([size])).repeat(pieces, axis=1)
        table[..., TOP] = np.arange(pieces)

        def finish(_row: int, _views: Ints, results: list[Sequence[Array]]) -> dict[str, Array]:
            for place, values in enumerate(results):
                scores = dict(zip(outputs, values, strict=True)).get(self.signature.output)
                own = tensor[place] if self._divisible else tensor
                if scores is not None and not np.isfinite(scores.max()) and np.abs(own).max() < _WILD:
                    raise CnnregError(f"image {place}: " * (pieces > 1) + _NOT_FINITE)
            parts = zip(outputs, zip(*results, strict=True), strict=True)
            return {name: np.concatenate(each) if pieces > 1 else np.asarray(each[0]) for name, each in parts}

        runners = {size: self._usual if size == self._usual_size else self._alone}
        return Gathering(str(self.version), runners, outputs, table, finish)

    def _check(self, name: str, tensor: Array, outputs: Sequence[str]) -> None:
        check_outputs(outputs, self._bytes_per_pixel)
        fits = tensor.ndim == 4 and all(
            declared in (FREE, size) for declared, size in zip(self.input.shape, tensor.shape, strict=True)
        )
        expected = (self.input.name, self.input.dtype, self._depth)
        if not fits or (name, tensor.dtype.name, self._as_nhwc(tensor).shape[3]) != expected:
            raise UsageError(
                f"{self.version} takes {self.input}, not {TensorSpec(name, tensor.dtype.name, tensor.shape)}"
            )
        check_image_count(len(tensor))
        if (tensor[0] if self._divisible else tensor).size > MAX_MAP_PIXELS * self._depth:
            raise UsageError(f"{self.version} runs on at most {MAX_MAP_PIXELS:,} pixels at once; send fewer")
        if (
            sum(map(self._bytes_per_pixel.__getitem__, outputs)) * tensor.size
            > MAX_OUTPUT_BYTES * self._depth
        ):
            raise UsageError(
                f"the outputs would pass {MAX_OUTPUT_BYTES >> 20} MiB; send fewer images at once"
            )

    def _as_nhwc(self, tensor: Array) -> Array:
        return tensor.transpose(0, 2, 3, 1) if self.signature.layout == "nchw" else tensor

    def _noise(self, rows: int, brightness: float) -> Array:
        depth, size = self._depth, self._usual_size
        shape = (rows, depth, *size) if self.signature.layout == "nchw" else (rows, *size, depth)
        white = 255 if self.input.dtype == "uint8" else 1
        return np.random.default_rng(0).uniform(0, white * brightness, shape).astype(self.input.dtype)

    def _rows_are_independent(
        self, first: Array, second: Array, names: Sequence[str], alone: Sequence[Array]
    ) -> bool:
        """Whether callers may share a batch: no answer may depend on a stranger's image."""
        try:
            together = self._alone.run_tensor(np.concatenate([first, second]), names)
        except InputError:
            return False
        return all(
            both.shape == (2, *one.shape[1:]) and _agree(both[:1], one)
            for both, one in zip(together, alone, strict=True)
        )


def check_outputs(wanted: Iterable[str], names: Collection[str]) -> None:
    for name in set(wanted) - set(names):
        raise UsageError(f"there is no output {name[:200]!r} for this input; there are {listing(names)}")


def _agree(a: Array, b: Array) -> bool:
    if a.dtype.kind != "f":
        return np.array_equal(a, b)
    return np.allclose(a, b, rtol=0, atol=2e-3 * float(np.abs(b).max(initial=0)))
