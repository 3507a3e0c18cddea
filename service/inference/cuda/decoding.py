"""Images into device memory: nvImageCodec decodes plain JPEGs, and Pillow the rest."""

import importlib
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import cupy as cp
import numpy as np

from cnnreg.errors import CnnregError
from cnnreg.service.inference import batches
from cnnreg.service.inference.backend import Sources
from cnnreg.service.inference.batches import ImageBatch, Mask, Pixels
from cnnreg.service.inference.cpu import PillowDecoder
from cnnreg.service.inference.cuda import layout, trial
from cnnreg.service.inference.cuda.colour import colour_table
from cnnreg.service.inference.cuda.gpu import Gpu
from cnnreg.service.inference.cuda.guarding import guarded
from cnnreg.service.inference.views import AS_STORED, DEFERRED, Ints, Size

log = logging.getLogger(__name__)

CACHED_COLOUR_TABLES = 64  # of 0.4 MB each
_KEPT_BYTES = 2**31
_MOST_THREADS = 16  # of one decoder; each keeps two pinned buffers the size of its largest image
# With fancy upsampling its pixels are exactly Pillow's. No image is large enough to pass the threshold.
_OPTIONS = ":fancy_upsampling=1 :hybrid_huffman_threshold=999999999"
_STAGING_BYTES = 2**27  # in which a batch is made ready
_MISSING_DATA = 128  # the grey that nvJPEG may paint where whole restart intervals are missing


class UploadingDecoder:
    """Pillow's pixels. An image with one canvas is resized to it here; the kernel makes several from one."""

    full_size = False

    def __init__(self, gpu: Gpu, pillow: PillowDecoder) -> None:
        self._gpu, self._pillow = gpu, pillow
        self.depth, self.accepts, self.batch_size = pillow.depth, pillow.accepts, pillow.batch_size

    def decode(self, images: ImageBatch, canvases: Ints) -> tuple[Sources, dict[int, CnnregError]]:
        # Whole and at once: the kernel resizes only what a view shows anyway.
        canvases = canvases[..., :3] & np.array([-1, -1, ~DEFERRED])
        # From twice the size, a second resize changes as little as decoding at reduced size does.
        sizes, colours = (
            np.minimum(images.sizes, 2 * canvases[..., :2].max(axis=1)),
            canvases[..., 2] & AS_STORED,
        )
        sizes = np.where(colours.any(axis=1, keepdims=True), images.sizes, sizes)
        copies = [np.column_stack([sizes, style]) for style in (colours.min(axis=1), colours.max(axis=1))]
        alike = (canvases == canvases[:, :1]).all(axis=(1, 2), keepdims=True)
        return self._upload(images, np.where(alike, canvases[:, :1], np.stack(copies, axis=1)))

    def _upload(self, images: ImageBatch, canvases: Ints) -> tuple[Sources, dict[int, CnnregError]]:
        """An ensemble may need an image both in sRGB and as stored. The second then lies below the first."""
        decoded, errors = self._pillow.decode(images, canvases)
        copies = [[each[canvas] for canvas in sorted(each or ())] for each in decoded]
        stacked = (np.concatenate(each) if len(each) > 1 else each[0] if each else None for each in copies)
        sources = _sources([None if each is None else self._gpu.upload(each) for each in stacked])
        rasters, twice = sources["raster"], np.array([len(each) > 1 for each in copies])
        heights: Ints = rasters[twice, layout.HEIGHT] // 2
        steps: Ints = rasters[twice, layout.ROW_STEP]
        rasters[twice, layout.HEIGHT], rasters[twice, layout.TO_STORED] = heights, heights * steps
        return sources, errors


class Codecs:
    """The few nvImageCodec decoders that all threads share. They are `usable` if they pass the trial.

    CPU threads read the Huffman codes, and the GPU does the rest. The quicker ways report no cut file, and
    an H100's hardware decoder then shows an earlier image, perhaps another caller's, in the missing part.
    """

    count = 2
    depth = count + 1  # one more batch is made ready meanwhile

    def __init__(self, gpu: Gpu, cores: int) -> None:
        library = _import_quietly("nvidia.nvimgcodec")
        self._gpu, self._as_stored = gpu, library.DecodeParams(apply_exif_orientation=False)
        self._colours = lru_cache(CACHED_COLOUR_TABLES)(self._upload_colours)
        self._unchanged = gpu.upload(np.array([[1] * 3, [0] * 3], np.float32))
        self._decoders, self._staging = SimpleQueue[Any](), SimpleQueue[Pixels]()
        runtime, backend = cp.cuda.runtime, library.Backend(library.BackendKind.HYBRID_CPU_GPU)
        # Or the driver would unmap the decoded images' memory at every synchronisation.
        pool = runtime.deviceGetDefaultMemPool(gpu.index)
        runtime.memPoolSetAttribute(pool, runtime.cudaMemPoolAttrReleaseThreshold, _KEPT_BYTES)
        threads = min(math.ceil(cores / self.count), _MOST_THREADS)
        for _ in range(self.depth):
            self._staging.put(np.empty(_STAGING_BYTES, np.uint8))
        for _ in range(self.count):
            self._decoders.put(library.Decoder(gpu.index, threads, [backend], _OPTIONS))
        if fault := trial.fault(lambda images: self.decode(images)[1]):
            log.warning("decoding JPEGs with Pillow, which is slower, as nvJPEG %s", fault)
        self.usable = not fault

    def decode(self, images: ImageBatch) -> tuple[Sources, Mask]:
        """The images, upright and with their colour tables, and which of them are whole."""
        with _borrowed(self._staging) as room:
            files, protected = guarded(images, room)
            with _borrowed(self._decoders) as decoder:
                sources, whole = self._decode(decoder, files)
        rasters, kinds = sources["raster"], images.headers[:, batches.KIND].tolist()
        rasters[:] = layout.upright(rasters, images.headers[:, batches.ORIENTATION])
        for place, profile in enumerate(images.profiles):
            if profile and (table := self._colours(profile, kinds[place])) is not None:
                rasters[place, layout.COLOURS], sources["colours"][place] = table.data.ptr, table
        return sources, whole & protected & (rasters[:, layout.SIZE] == images.sizes).all(axis=1)

    def _decode(self, decoder: Any, files: list[Pixels]) -> tuple[Sources, Mask]:
        """An image isn't whole if it failed, or ends in the grey of missing data."""
        with self._gpu.using() as stream:
            try:
                decoded = decoder.decode(files, params=self._as_stored, cuda_stream=stream.ptr)
            except RuntimeError:  # Pillow then finds out which file is at fault
                decoded = [None] * len(files)
            sources = _sources(decoded)
            whole: Mask = sources["raster"][:, layout.ADDRESS] != 0
            rasters = sources["raster"][whole]
            corners = self._gpu.cut(
                rasters, layout.last_pixels(rasters), len(whole), Size(1, 1), self._unchanged
            )
            whole[whole] = (corners.get()[: len(rasters)] != _MISSING_DATA).any(axis=(1, 2, 3))
        return sources, whole

    def _upload_colours(self, profile: bytes, kind: int) -> Any:
        table = colour_table(profile, grey=kind == batches.GREY_JPEG)
        return None if table is None else self._gpu.upload(table)


class JpegDecoder:
    depth, full_size = Codecs.depth, True

    def __init__(
        self,
        codecs: Codecs,
        fallback: UploadingDecoder,
        on_fallback: Callable[[int], None],
        pixels: int,
        capacity: int,
    ) -> None:
        self._codecs, self._fallback, self._on_fallback = codecs, fallback, on_fallback
        self._most_pixels, self._capacity = pixels, capacity

    def accepts(self, images: ImageBatch, pixels: Ints) -> Mask:
        """Only files in one scan: no guard can show that a whole scan is missing."""
        kinds, scans = images.headers[:, batches.KIND], images.headers[:, batches.SCAN_START]
        return (kinds <= batches.GREY_JPEG) & (scans > 0) & (images.areas <= self._most_pixels)

    def batch_size(self, waiting: int, running: Sequence[int], together: int = 1) -> int:
        return min(waiting, self._capacity)

    def decode(self, images: ImageBatch, canvases: Ints) -> tuple[Sources, dict[int, CnnregError]]:
        sources, whole = self._codecs.decode(images)
        (failed,) = (~whole).nonzero()
        if not len(failed):
            return sources, {}
        # Pillow reads what the GPU couldn't, or gives the same error as on a CPU.
        self._on_fallback(len(failed))
        sources[failed], errors = self._fallback.decode(images.take(failed), canvases[failed])
        return sources, {int(failed[place]): error for place, error in errors.items()}


@contextmanager
def _borrowed[Item](pool: SimpleQueue[Item]) -> Iterator[Item]:
    item = pool.get()
    try:
        yield item
    finally:
        pool.put(item)


def _sources(images: Sequence[Any]) -> Sources:
    sources = np.zeros(len(images), layout.SOURCE)
    sources["pixels"] = np.fromiter(images, object, len(images))
    interfaces = (None if image is None else image.__cuda_array_interface__ for image in images)
    sources["raster"] = layout.rasters_of(interfaces)
    return sources


def _import_quietly(module: str) -> Any:
    """nvImageCodec prints an error for each optional decoder that is absent, and for each damaged file."""
    os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "0")
    standard_error = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            return importlib.import_module(module)
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)
