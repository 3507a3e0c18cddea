"""Running an imported graph unchanged, on the caller's own tensors.

They go through the engine like any image, and so share its admission, fairness and cancellation.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cnnreg.errors import CnnregError, InputError, UsageError
from cnnreg.registry import Version
from cnnreg.registry.manifest import ORIGINAL
from cnnreg.service.inference.backend import Network, Source
from cnnreg.service.inference.engine import Engine, Files, Program, Run, Task
from cnnreg.service.inference.programs import MAX_MAP_PIXELS
from cnnreg.service.inference.sessions import first_line
from cnnreg.service.inference.views import Size, View
from cnnreg.service.rpc.gateway import check_image_count
from cnnreg.service.rpc.open_inference.signatures import FREE, Signature, Tensor, own_signature
from cnnreg.service.rpc.open_inference.tensors import Array

MAX_BATCH = 16
MAX_OUTPUT_BYTES = 256 * 2**20
# Such input is no image but perf_analyzer's random bits, which must be answered, if only with NaN.
_WILD = 1e4
# A task starts from an image, and these need none.
_BLANK = np.zeros((1, 1, 3), np.uint8)


class _Piece(View):
    """A view that brings its own input: one image of a tensor, or all of one that can't be divided."""

    tensor: Array


class _TensorLane:
    def __init__(self, network: Network, name: str, capacity: int, depth: int) -> None:
        self._network, self._name, self._capacity, self.depth = network, name, capacity, depth

    def batch_size(self, waiting: int, running: Sequence[int]) -> int:
        """A power of two, as a GPU keeps plans for only a few shapes."""
        return min(self._capacity, 1 << (math.ceil(waiting / self.depth).bit_length() - 1))

    def run(self, views: Sequence[tuple[Source, View]], outputs: Sequence[str]) -> Sequence[Array]:
        pieces = [view.tensor for _, view in views if isinstance(view, _Piece)]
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


class Original:
    """An imported version's own graph, loaded and warm."""

    def __init__(self, engine: Engine, version: Version, files: Files, signature: Signature) -> None:
        self.version, self.signature, self.network = (
            version,
            signature,
            engine.network(version, ORIGINAL, files),
        )
        (self.input,), crop = signature.inputs, version.manifest.preprocessing.crop
        self._usual_size, self._depth = Size(crop, crop), 1 if signature.channels == "grey" else 3
        self._alone = _TensorLane(self.network, self.input.name, capacity=1, depth=1)

        rows, names = max(self.input.shape[0], 1), [output.name for output in signature.outputs]
        first, second = self._noise(rows, brightness=0.5), self._noise(rows, brightness=1)
        results = self._alone.run_tensor(first, names)
        self._bytes_per_pixel = {
            name: result.nbytes / (rows * crop**2) for name, result in zip(names, results, strict=True)
        }
        self._divisible = signature.has_batch_axis and self._rows_are_independent(
            first, second, names, results
        )
        capacity = MAX_BATCH if self._divisible else 1
        self._usual = _TensorLane(self.network, self.input.name, capacity, engine.backend.network_threads)

    def pieces(self, name: str, tensor: Array, outputs: Sequence[str]) -> list[Array]:
        """The parts of a tensor that run apart, if the graph takes it."""
        fits = tensor.ndim == 4 and all(
            declared in (FREE, size) for declared, size in zip(self.input.shape, tensor.shape, strict=True)
        )
        expected = (self.input.name, self.input.dtype, self._depth)
        if not fits or (name, tensor.dtype.name, self._as_nhwc(tensor).shape[3]) != expected:
            raise UsageError(
                f"{self.version} takes {self.input}, not {Tensor(name, tensor.dtype.name, tensor.shape)}"
            )
        check_image_count(len(tensor))
        pieces = np.split(tensor, len(tensor)) if self._divisible else [tensor]
        if pieces[0].size > MAX_MAP_PIXELS * self._depth:
            raise UsageError(f"{self.version} runs on at most {MAX_MAP_PIXELS:,} pixels at once; send fewer")
        if (
            sum(map(self._bytes_per_pixel.__getitem__, outputs)) * tensor.size
            > MAX_OUTPUT_BYTES * self._depth
        ):
            raise UsageError(
                f"the outputs would pass {MAX_OUTPUT_BYTES >> 20} MiB; send fewer images at once"
            )
        return pieces

    def task(self, tensor: Array, outputs: tuple[str, ...]) -> Task[Sequence[Array]]:
        size = Size(*self._as_nhwc(tensor).shape[1:3])
        piece, lane = _Piece(Size(1, 1), 0, 0, size), self._usual if size == self._usual_size else self._alone
        piece.tensor = tensor

        def program() -> Program[Sequence[Array]]:
            (results,) = yield [Run(str(self.version), lane, piece, outputs)]
            scores = dict(zip(outputs, results, strict=True)).get(self.signature.output)
            if scores is not None and not np.isfinite(scores.max()) and np.abs(tensor).max() < _WILD:
                raise CnnregError("the model's scores for this input are not finite")
            return results

        task = Task(_BLANK, program())
        task.pixels = len(tensor) * size.area
        return task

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


def _agree(a: Array, b: Array) -> bool:
    if a.dtype.kind != "f":
        return np.array_equal(a, b)
    return np.allclose(a, b, rtol=0, atol=2e-3 * float(np.abs(b).max(initial=0)))


class Offer:
    """What a version has for callers with tensors of their own. A canary may have nothing."""

    def __init__(self, version: Version, original: Original | None) -> None:
        self.version, self.original = version, original
        self.networks = {ORIGINAL: original.network} if original else {}


@dataclass(frozen=True)
class Unchanged:
    def load(self, engine: Engine, version: Version, files: Files) -> Offer:
        signature = own_signature(version.manifest)
        return Offer(version, Original(engine, version, files, signature) if signature else None)
