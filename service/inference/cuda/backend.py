"""The CUDA back end: nvImageCodec decodes, a CuPy kernel cuts views, and ONNX Runtime runs them."""

from collections.abc import Callable, Sequence
from functools import cache

import cupy as cp
import onnxruntime as ort

from cnnreg.errors import ConflictError
from cnnreg.service.inference.backend import Capacity, Decoder, GraphFile, LoadedGraph
from cnnreg.service.inference.cpu import Cores, pillow_decoders
from cnnreg.service.inference.cuda.decoding import Codecs, JpegDecoder, UploadingDecoder
from cnnreg.service.inference.cuda.gpu import Gpu
from cnnreg.service.inference.cuda.network import CudaNetwork

# The most pixels in a JPEG, and how many such the GPU decodes in one call. Larger ones go to Pillow,
# which reads them at reduced size for little more than their Huffman codes cost.
JPEG_BATCHES = ((1_000_000, 256), (4_000_000, 32))


@cache
def _open_gpu(index: int) -> Gpu:
    """Once in a process: all that share the working memory must share the compute stream."""
    ort.preload_dlls()
    ort.set_default_logger_severity(3)  # its warnings are advice for a graph's author
    return Gpu(index)


class CudaBackend:
    """`on_fallback` hears how many JPEGs Pillow had to read after the GPU."""

    network_threads = 4

    def __init__(self, index: int, cores: int, on_fallback: Callable[[int], None]) -> None:
        self._gpu = gpu = _open_gpu(index)
        self.capacity = Capacity(window=4096, pixels=gpu.card_bytes // 32, queue=2**17)
        codecs = Codecs(gpu, cores)
        pillow = [UploadingDecoder(gpu, each) for each in pillow_decoders(Cores(cores))]
        jpeg = [JpegDecoder(codecs, pillow[-1], on_fallback, *limits) for limits in JPEG_BATCHES]
        self.decoders: Sequence[Decoder] = [*jpeg, *pillow] if codecs.usable else pillow
        self.decode_threads = cores + 1 + JpegDecoder.depth
        name = cp.cuda.runtime.getDeviceProperties(index)["name"].decode()
        decoder = "nvJPEG" if codecs.usable else "Pillow"
        self.description = f"cuda:{index} ({name}, decoding JPEGs with {decoder})"

    def limit_memory(self, limit: int | None, make_room: Callable[[], bool]) -> int:
        memory = self._gpu.memory
        memory.limit, memory.make_room = limit or memory.limit, make_room
        return memory.limit // 2

    def open(self, graph: GraphFile) -> LoadedGraph:
        if graph.integer:
            raise ConflictError("an INT8 version runs only on CPUs; use its parent, or pass --device cpu")
        return CudaNetwork(self._gpu, graph)
