"""ONNX Runtime's sessions on a GPU."""

import json
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import cupy as cp
import numpy as np
import onnxruntime as ort

from cnnreg.service.inference.backend import Sources
from cnnreg.service.inference.batches import Array
from cnnreg.service.inference.cuda.gpu import Gpu
from cnnreg.service.inference.prepared import NORMALIZATION, PreparedGraph
from cnnreg.service.inference.sessions import open_session
from cnnreg.service.inference.views import Ints, Size

PROVIDER = "CUDAExecutionProvider"
_SETTINGS = {
    "prefer_nhwc": "1",
    "cudnn_conv_algo_search": "HEURISTIC",  # plans eight times sooner, and runs as fast
    "arena_extend_strategy": "kSameAsRequested",
}
_SHARING = {
    "session.use_env_allocators": "1",
    # Weights are uploaded off the compute stream, so never into memory that a queued batch may still use.
    "session.use_device_allocator_for_initializers": "1",
    "session.record_ep_graph_assignment_info": "1",
}
# ONNX Runtime leaves arithmetic on shapes to the CPU on purpose.
_ON_SHAPES = {"Add", "Cast", "Concat", "Div", "Equal", "Gather", "Mul", "Reshape", "Shape", "Slice"}
_ON_SHAPES |= {"Squeeze", "Sub", "Unsqueeze", "Where"}


def share_working_memory(index: int) -> None:
    """One arena for all of a GPU's sessions. They queue work on one stream, so each can reuse it all."""
    place = ort.OrtMemoryInfo("Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, index, ort.OrtMemType.DEFAULT)
    arena = ort.OrtArenaCfg({"arena_extend_strategy": 1})  # by what is asked, not by powers of two
    ort.create_and_register_allocator_v2(PROVIDER, place, {"device_id": str(index)}, arena)


class ViewSession:
    """A prepared graph, which runs on views."""

    def __init__(self, gpu: Gpu, graph: PreparedGraph, *, fuse: bool) -> None:
        self._gpu, self._lock, self.size = gpu, threading.Lock(), graph.size
        own = {"device_id": gpu.index, "user_compute_stream": gpu.compute.ptr, "fuse_conv_bias": int(fuse)}
        settings = _SETTINGS | {name: str(value) for name, value in own.items()}
        with gpu.using():
            self._session = session = open_session(graph.path, PROVIDER, settings, 1, entries=_SHARING)
        stated = session.get_modelmeta().custom_metadata_map[NORMALIZATION]
        self._normalization = gpu.upload(np.array(json.loads(stated), np.float32))
        self._input, self._without_waiting = session.get_inputs()[0].name, ort.RunOptions()
        self._without_waiting.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.outputs: Sequence[str] = [output.name for output in session.get_outputs()]
        elsewhere = (
            part for part in session.get_provider_graph_assignment_info() if part.ep_name != PROVIDER
        )
        self.left_on_cpu = {node.op_type for part in elsewhere for node in part.get_nodes()} - _ON_SHAPES

    def run(
        self, sources: Sources, views: Ints, rows: int, size: Size, outputs: Sequence[str]
    ) -> list[Array]:
        """The lock is held only to queue the work, so the next batch waits on the device, not for Python."""
        gpu, binding = self._gpu, self._session.io_binding()
        with gpu.using(gpu.compute) as stream:
            with self._lock:
                batch = gpu.cut(sources["raster"], views, rows, size, self._normalization)
                binding.bind_input(self._input, "cuda", gpu.index, np.float16, batch.shape, batch.data.ptr)
                for name in outputs:
                    binding.bind_output(name, "cuda", gpu.index)
                self._session.run_with_iobinding(binding, self._without_waiting)
                done = stream.record(cp.cuda.Event(block=True, disable_timing=True))
            done.synchronize()
        return [
            gpu.download(each.data_ptr(), [len(views), *each.shape()[1:]]) for each in binding.get_outputs()
        ]


class TensorSession:
    """A graph as it is, with a stream and memory of its own."""

    def __init__(self, gpu: Gpu, graph: Path) -> None:
        self._gpu, self._lock, self.size = gpu, threading.Lock(), graph.stat().st_size
        with gpu.using():
            self._session = open_session(graph, PROVIDER, _SETTINGS | {"device_id": str(gpu.index)}, 1)

    def run(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> Sequence[Array]:
        with self._gpu.using(), self._lock:
            return self._session.run(outputs, inputs)  # type: ignore[no-any-return]
