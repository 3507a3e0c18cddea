"""The calls into CUDA: nvImageCodec decodes, a CuPy kernel cuts views, and ONNX Runtime runs them."""

import importlib
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from queue import SimpleQueue
from typing import Any, cast

import cupy as cp
import numpy as np
import onnx
import onnxruntime as ort
from cupyx import jit
from numpy.typing import NDArray

from cnnreg.errors import CnnregError, ConflictError
from cnnreg.images import Header
from cnnreg.service.inference.backend import Decoder, Floats, Network, Order, Pixels
from cnnreg.service.inference.cpu import PillowDecoder, resize_on_cpu
from cnnreg.service.inference.cpu_sessions import Cores
from cnnreg.service.inference.cuda.faults import explained
from cnnreg.service.inference.cuda.half import to_half_precision
from cnnreg.service.inference.cuda.kernel import cut_views
from cnnreg.service.inference.cuda.layout import Raster, view_table
from cnnreg.service.inference.cuda.network import CudaNetwork
from cnnreg.service.inference.sessions import open_session
from cnnreg.service.inference.views import Size, View

Rasters = Mapping[Size, Raster]

# The most pixels in a JPEG, and how many such the GPU decodes in one call. Larger ones go to Pillow.
JPEG_BATCHES = ((1_000_000, 256), (16_000_000, 16), (64_000_000, 4))
BLOCK = Size(8, 32)
with warnings.catch_warnings(action="ignore", category=FutureWarning):  # CuPy calls its JIT experimental
    _cut_views = jit.rawkernel()(cut_views)


class Gpu(threading.local):
    """One GPU as one thread sees it, with a stream of its own so that threads overlap."""

    def __init__(self, index: int) -> None:
        self.index = index
        cp.cuda.Device(index).use()
        self.stream = cp.cuda.Stream(non_blocking=True)

    def explained(self) -> AbstractContextManager[None]:
        return explained(self.stream.synchronize)

    def upload(self, canvases: Mapping[Size, Pixels] | CnnregError) -> Rasters | CnnregError:
        if isinstance(canvases, CnnregError):
            return canvases
        with self.stream:
            arrays = {size: cp.asarray(np.ascontiguousarray(pixels)) for size, pixels in canvases.items()}
            self.stream.synchronize()
            return {size: Raster.of(array.__cuda_array_interface__, array) for size, array in arrays.items()}

    def cut(self, views: Sequence[tuple[Rasters, View]], rows: int, size: Size) -> Any:
        with self.stream:
            batch = cp.zeros((rows, *size, 3), cp.uint8)
            if views:
                start, length, table = view_table([(rasters[view.canvas], view) for rasters, view in views])
                # Always past 32 bits, or CuPy would compile a second kernel for long spans under traffic.
                length = max(length, 2**32)
                span = cp.cuda.MemoryPointer(cp.cuda.UnownedMemory(start, length, views, self.index), 0)
                blocks = (-(-size.width // BLOCK.width), -(-size.height // BLOCK.height), len(views))
                arguments = (cp.ndarray(length, cp.uint8, span), cp.asarray(table), batch)
                _cut_views(blocks, (BLOCK.width, BLOCK.height), arguments)
            self.stream.synchronize()
        return batch


class UploadingDecoder(PillowDecoder):
    def __init__(self, gpu: Gpu, threads: int) -> None:
        super().__init__(Cores(threads))
        self._gpu = gpu

    def decode(self, orders: Sequence[Order]) -> Sequence[Rasters | CnnregError]:
        canvases = super().decode(orders)
        with self._gpu.explained():
            return [self._gpu.upload(each) for each in canvases]


def _import_quietly(module: str) -> Any:
    """nvImageCodec prints an error for each of its optional decoders, which we neither install nor use."""
    standard_error = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            return importlib.import_module(module)
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)


class Codecs:
    """The few nvImageCodec decoders that all threads share, each with its own stream."""

    count = 2

    def __init__(self, index: int) -> None:
        nvimgcodec = _import_quietly("nvidia.nvimgcodec")
        self._as_stored = nvimgcodec.DecodeParams(apply_exif_orientation=False)
        self._idle: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        for _ in range(self.count):
            # With fancy upsampling its pixels are exactly Pillow's.
            decoder = nvimgcodec.Decoder(
                device_id=index, max_num_cpu_threads=4, options=":fancy_upsampling=1"
            )
            self._idle.put((decoder, cp.cuda.Stream(non_blocking=True)))

    def decode(self, files: list[bytes]) -> Sequence[Any]:
        """An image on the device for each file, or None."""
        decoder, stream = self._idle.get()
        try:
            return decoder.decode(files, params=self._as_stored, cuda_stream=stream.ptr)  # type: ignore[no-any-return]
        except RuntimeError:  # one file that it can't parse must not fail the others
            return [None] * len(files)
        finally:
            self._idle.put((decoder, stream))
            stream.synchronize()


class JpegDecoder:
    depth = Codecs.count

    def __init__(self, gpu: Gpu, codecs: Codecs, capacity: int) -> None:
        self._gpu, self._codecs, self._capacity = gpu, codecs, capacity

    def batch_size(self, waiting: int, running: Sequence[int]) -> int:
        return min(waiting, self._capacity)

    def full_size_pixels(self, order: Order) -> int:
        header = cast(Header, order.image)
        return header.width * header.height

    def decode(self, orders: Sequence[Order]) -> Sequence[Rasters | CnnregError]:
        with self._gpu.explained(), cp.cuda.Device(self._gpu.index):
            headers = [cast(Header, order.image) for order in orders]
            rasters = self._whole_rasters(headers, self._codecs.decode([header.data for header in headers]))
            # Pillow reads what the GPU couldn't, or gives the same error as on a CPU.
            return [
                dict.fromkeys(order.canvases, raster) if raster else self._gpu.upload(resize_on_cpu(order))
                for order, raster in zip(orders, rasters, strict=True)
            ]

    def _whole_rasters(self, headers: Sequence[Header], images: Sequence[Any]) -> list[Raster | None]:
        """Upright; or None for an image that failed, or that ends in the grey of missing data."""
        stored = {
            place: Raster.of(interface, image)
            for place, image in enumerate(images)
            if image is not None and (interface := image.__cuda_array_interface__)["shape"][2] == 3
        }
        last_pixels = [({raster.size: raster}, raster.last_pixel) for raster in stored.values()]
        with self._gpu.stream:
            colours = self._gpu.cut(last_pixels, len(headers), Size(1, 1)).get()
        rasters: list[Raster | None] = [None] * len(headers)
        for (place, raster), grey in zip(stored.items(), (colours == 128).all(axis=(1, 2, 3)), strict=False):
            header = headers[place]
            upright = raster.upright(header.orientation)
            if not grey and upright.size == (header.height, header.width):
                rasters[place] = upright
        return rasters


class CudaSession:
    def __init__(self, gpu: Gpu, graph: bytes | Path, *, fuse: bool) -> None:
        settings = {
            "device_id": str(gpu.index),
            "prefer_nhwc": "1",
            "fuse_conv_bias": str(int(fuse)),
            "cudnn_conv_algo_search": "HEURISTIC",  # plans eight times sooner, and runs as fast
            "arena_extend_strategy": "kSameAsRequested",  # sessions share the GPU
        }
        self._gpu, self._lock = gpu, threading.Lock()
        with gpu.explained():
            self._session = open_session(graph, "CUDAExecutionProvider", settings, threads=1)

    def run(
        self, views: Sequence[tuple[Rasters, View]], rows: int, size: Size, outputs: Sequence[str]
    ) -> Sequence[Floats]:
        with self._gpu.explained():
            batch = self._gpu.cut(views, rows, size)
            binding = self._session.io_binding()
            binding.bind_input("pixels", "cuda", self._gpu.index, np.uint8, batch.shape, batch.data.ptr)
            for name in outputs:
                binding.bind_output(name, "cpu")
            with self._lock:
                self._session.run_with_iobinding(binding)
            return binding.copy_outputs_to_cpu()  # type: ignore[no-any-return]

    def run_tensors(
        self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]
    ) -> Sequence[NDArray[Any]]:
        with self._gpu.explained(), self._lock:
            return self._session.run(outputs, inputs)  # type: ignore[no-any-return]


class CudaSessions:
    def __init__(self, gpu: Gpu, graph: Path) -> None:
        self._gpu, self._graph = gpu, graph
        model = onnx.load_model_from_string(graph.read_bytes())
        self.outputs: Sequence[str] = [output.name for output in model.graph.output]

    @cached_property
    def _half(self) -> bytes:
        return to_half_precision(self._graph)

    def open(self, *, fuse: bool = False, half: bool = True) -> CudaSession:
        return CudaSession(self._gpu, self._half if half else self._graph, fuse=fuse)


class CudaBackend:
    network_threads = 4
    window = 2048

    def __init__(self, index: int, cores: int) -> None:
        ort.preload_dlls()
        self._gpu = Gpu(index)
        name = cp.cuda.runtime.getDeviceProperties(index)["name"].decode()
        self.description = f"cuda:{index} ({name})"
        self.pixel_budget = cp.cuda.Device(index).mem_info[1] // 32
        self._pillow = UploadingDecoder(self._gpu, cores)
        codecs = Codecs(index)
        self._jpeg = [(most, JpegDecoder(self._gpu, codecs, capacity)) for most, capacity in JPEG_BATCHES]
        self.decode_threads = cores + JpegDecoder.depth
        self._compile_kernel()

    def decoder_for(self, image: Header | Pixels) -> Decoder:
        if not (isinstance(image, Header) and image.plain_jpeg):
            return self._pillow
        return next(
            (decoder for most, decoder in self._jpeg if image.width * image.height <= most), self._pillow
        )

    def open(self, graph: Path, *, fixed_size: bool, integer: bool) -> Network:
        if integer:
            raise ConflictError("an INT8 version runs only on CPUs; use its parent, or pass --device cpu")
        return CudaNetwork(CudaSessions(self._gpu, graph), fixed_size=fixed_size)

    def _compile_kernel(self) -> None:
        rasters = self._gpu.upload({BLOCK: np.zeros((*BLOCK, 3), np.uint8)})
        assert not isinstance(rasters, CnnregError)
        self._gpu.cut([(rasters, View.whole(BLOCK))], 1, BLOCK)
