"""ONNX Runtime's sessions on a GPU."""

import json
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy as cp
import numpy as np

from cnnreg.service.inference.backend import Sources
from cnnreg.service.inference.batches import Array
from cnnreg.service.inference.cuda.gpu import Gpu
from cnnreg.service.inference.cuda.memory import PROVIDER, SESSION_ENTRIES
from cnnreg.service.inference.prepared import NORMALIZATION, PreparedGraph
from cnnreg.service.inference.sessions import open_session
from cnnreg.service.inference.views import Ints, Size

_SETTINGS = {
    "prefer_nhwc": "1",
    "cudnn_conv_algo_search": "HEURISTIC",  # plans eight times sooner, and runs as fast
    "arena_extend_strategy": "kSameAsRequested",
}
# ONNX Runtime leaves arithmetic on shapes to the CPU on purpose.
_ON_SHAPES = {"Add", "Cast", "Concat", "Div", "Equal", "Gather", "Mul", "Reshape", "Shape", "Slice"}
_ON_SHAPES |= {"Squeeze", "Sub", "Unsqueeze", "Where"}


class Session:
    """It works on the GPU's compute stream, in the memory that all sessions share."""

    def __init__(self, gpu: Gpu, graph: PreparedGraph, *, fuse: bool = False) -> None:
        self._gpu, self._lock, self.size = gpu, threading.Lock(), graph.size
        own = {"device_id": gpu.index, "user_compute_stream": gpu.compute.ptr, "fuse_conv_bias": int(fuse)}
        settings = _SETTINGS | {name: str(value) for name, value in own.items()}
        entries = SESSION_ENTRIES | {"session.record_ep_graph_assignment_info": "1"}
        with gpu.using():
            gpu.memory.register()
            self._session = session = open_session(graph.path, PROVIDER, settings, 1, entries=entries)
        self._input = session.get_inputs()[0].name
        self.outputs: Sequence[str] = [output.name for output in session.get_outputs()]
        parts = [part for part in session.get_provider_graph_assignment_info() if part.ep_name != PROVIDER]
        self.left_on_cpu = {node.op_type for part in parts for node in part.get_nodes()} - _ON_SHAPES

    def _run(self, make_input: Callable[[], Any], outputs: Sequence[str]) -> Any:
        """The binding, once the device has written the outputs."""
        gpu = self._gpu

        def run(options: Any) -> Any:
            binding = self._session.io_binding()
            with gpu.using(gpu.compute) as stream:
                # Held only to queue the work, so the next batch waits on the device, not for Python.
                with self._lock:
                    batch = make_input()
                    binding.bind_input(
                        self._input, "cuda", gpu.index, batch.dtype.type, batch.shape, batch.data.ptr
                    )
                    for name in outputs:
                        binding.bind_output(name, "cuda", gpu.index)
                    self._session.run_with_iobinding(binding, options)
                    done = stream.record(cp.cuda.Event(block=True, disable_timing=True))
                done.synchronize()
            return binding

        return gpu.memory.attempt(run)


class ViewSession(Session):
    """A prepared graph, which runs on views."""

    def __init__(self, gpu: Gpu, graph: PreparedGraph, *, fuse: bool) -> None:
        super().__init__(gpu, graph, fuse=fuse)
        stated = self._session.get_modelmeta().custom_metadata_map[NORMALIZATION]
        self._normalization = gpu.upload(np.array(json.loads(stated), np.float32))

    def run(
        self, sources: Sources, views: Ints, rows: int, size: Size, outputs: Sequence[str]
    ) -> list[Array]:
        gpu = self._gpu
        binding = self._run(
            partial(gpu.cut, sources["raster"], views, rows, size, self._normalization), outputs
        )
        return [
            gpu.download(each.data_ptr(), [len(views), *each.shape()[1:]]) for each in binding.get_outputs()
        ]


class TensorSession(Session):
    """A graph as it is, which runs on the caller's own tensor."""

    def run(self, tensor: Array, outputs: Sequence[str]) -> list[Array]:
        binding = self._run(partial(cp.asarray, np.ascontiguousarray(tensor)), outputs)
        with self._gpu.using():
            return list(binding.copy_outputs_to_cpu())
