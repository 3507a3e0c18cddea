"""The parts of the CUDA path that can be checked without a GPU. The `device` fixture covers the rest."""

import itertools
import types

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from PIL import Image, ImageOps

from cnnreg.errors import UnavailableError, UsageError
from cnnreg.service.inference import devices, protocols
from cnnreg.service.inference.backend import DeviceFaultError, OutOfMemoryError
from cnnreg.service.inference.cuda.faults import explained
from cnnreg.service.inference.cuda.half import to_half_precision
from cnnreg.service.inference.cuda.layout import Raster, view_table
from cnnreg.service.inference.cuda.network import CudaNetwork
from cnnreg.service.inference.views import Size, View
from tests.support import picture, register_tiny, tiny_graph, tiny_weights


@pytest.fixture
def kernel():
    pytest.importorskip("cupy", reason="CuPy is installed only on Linux x86-64")
    from cnnreg.service.inference.cuda import kernel

    return kernel


def run_on_cpu(kernel, monkeypatch, views, size):
    """The kernel is Python, so call it once for each thread of a grid that overhangs the views."""
    start, length, table = view_table(views)
    span = {"data": (start, True), "shape": (length,), "typestr": "|u1", "version": 3}
    memory = np.asarray(types.SimpleNamespace(__array_interface__=span))
    result = np.zeros((len(views), *size, 3), np.uint8)
    threads = itertools.product(range(size.width + 1), range(size.height + 1), range(len(views)))
    monkeypatch.setattr(kernel, "cp", np)
    monkeypatch.setattr(kernel, "jit", types.SimpleNamespace(grid=lambda _: next(threads)))
    for _ in range((size.width + 1) * (size.height + 1) * len(views)):
        kernel.cut_views(memory, table, result)
    return result


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_kernel_turns_resizes_crops_and_mirrors_as_pillow_does(kernel, monkeypatch, orientation):
    size, views, expected = Size(6, 7), [], []
    for shape, canvas, top, left, mirror in [
        ((31, 23), Size(6, 7), 0, 0, False),
        ((20, 26), Size(9, 11), 3, 1, True),
        ((3, 2), Size(8, 9), 2, 2, False),
        ((1, 1), Size(6, 7), 0, 0, True),
    ]:
        stored = np.random.default_rng(orientation).integers(0, 256, (*shape, 3), dtype=np.uint8)
        views.append(
            (
                Raster.of(stored.__array_interface__, stored).upright(orientation),
                View(canvas, top, left, size, mirror),
            )
        )
        image = Image.fromarray(stored)
        image.getexif()[0x0112] = orientation
        resized = ImageOps.exif_transpose(image).resize(canvas[::-1], Image.Resampling.BILINEAR)
        crop = resized.crop((left, top, left + size.width, top + size.height))
        expected.append(np.asarray(ImageOps.mirror(crop) if mirror else crop, int))
    assert np.abs(run_on_cpu(kernel, monkeypatch, views, size) - expected).max() <= 1


def test_the_kernel_copies_pixels_that_are_already_resized(kernel, monkeypatch):
    pixels = np.asarray(picture(12, 9))[:, :10]  # with padded rows
    view = View(Size(9, 10), 2, 3, Size(5, 6))
    (cut,) = run_on_cpu(
        kernel, monkeypatch, [(Raster.of(pixels.__array_interface__, pixels), view)], view.size
    )
    assert (cut == pixels[2:7, 3:9]).all()


def test_the_kernel_compiles_for_a_gpu(kernel, monkeypatch):
    from cupy._core import core
    from cupy.cuda import compiler
    from cupyx.jit import _compile, _cuda_types

    arrays = [(np.uint8, 1, False), (np.int64, 2, True), (np.uint8, 4, True)]
    kinds = tuple(_cuda_types.CArray(np.dtype(dtype), ndim, True, short) for dtype, ndim, short in arrays)
    source = _compile.transpile(
        kernel.cut_views, ['extern "C"', "__global__"], "cuda", kinds, _cuda_types.void
    )
    options = core.assemble_cupy_compiler_options(source.options)
    options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(options))
    monkeypatch.setattr(compiler, "_get_arch_for_options_for_nvrtc", lambda _: ("-arch=sm_90", "cubin"))
    binary, _ = compiler.compile_using_nvrtc(source.code, options)
    assert b"cut_views" in binary


def test_the_half_precision_graph_keeps_its_interface_and_its_answers(tmp_path):
    onnx.save(tiny_graph(tiny_weights(), convolutional=True), tmp_path / "graph")
    half = to_half_precision(tmp_path / "graph")
    assert {each.data_type for each in onnx.load_from_string(half).graph.initializer} == {
        onnx.TensorProto.FLOAT16
    }
    inputs = {"pixels": np.asarray(picture())[None]}
    exact, rounded = (
        ort.InferenceSession(graph, providers=["CPUExecutionProvider"]).run(None, inputs)
        for graph in (tmp_path / "graph", half)
    )
    for wanted, got in zip(exact, rounded, strict=True):
        assert got.dtype == np.float32
        assert got == pytest.approx(wanted, abs=0.02)


class Planner:
    """Stands for ONNX Runtime's CUDA provider, and notes which shapes each session has had to plan."""

    outputs = ("logits",)

    def __init__(self, room=1000):
        self.room, self.plans = room, []

    def open(self, *, fuse=False):
        planned = set()
        self.plans.append(planned)

        def run(views, rows, size, outputs):
            if rows > self.room:
                raise OutOfMemoryError("full")
            planned.add((rows, size))
            return [np.zeros((rows, 1))]

        return types.SimpleNamespace(run=run)


def traffic(lane, size, waiting):
    count = lane.batch_size(waiting, ())
    assert 1 <= count <= waiting
    assert len(lane.run([(None, View.whole(size))] * count, ["logits"])[0]) == count
    return count


@pytest.mark.parametrize("name", ["ten-crop", "multi-scale"])
def test_no_session_has_more_than_eight_shapes_and_traffic_plans_none(registry, name):
    (sizes,) = protocols.input_sizes(protocols.choose(name, register_tiny(registry).manifest)).values()
    planner = Planner()
    network = CudaNetwork(planner, fixed_size=name == "ten-crop")
    lanes = network.lanes(sizes)
    before = [set(plans) for plans in planner.plans]
    assert max(map(len, before)) <= 8
    for size, waiting in itertools.product(sizes, range(1, 300, 3)):
        traffic(network.lanes(sizes)[size], size, waiting)
    assert planner.plans == before
    assert lanes.keys() == sizes


def test_large_batches_are_not_padded_much():
    size = Size(224, 224)
    lane = CudaNetwork(Planner(), fixed_size=True).lanes([size])[size]
    assert [traffic(lane, size, waiting) for waiting in (10, 33, 130, 200, 900)] == [10, 32, 128, 200, 256]


def test_only_batches_that_fit_in_memory_are_planned():
    size = Size(224, 224)
    assert traffic(CudaNetwork(Planner(room=100), fixed_size=True).lanes([size])[size], size, 900) == 64


@pytest.mark.parametrize("fixed_size", [True, False])
def test_a_split_batch_runs_smaller_and_a_passing_shortage_leaves_no_trace(fixed_size):
    size, planner = Size(224, 224), Planner()
    lane = CudaNetwork(planner, fixed_size=fixed_size).lanes([size])[size]
    usual, planner.room = traffic(lane, size, 900), 2
    with pytest.raises(OutOfMemoryError):
        traffic(lane, size, 900)
    assert traffic(lane, size, 1) == 1
    planner.room = 1000
    assert traffic(lane, size, 900) == usual


@pytest.mark.parametrize(
    ("message", "sticks", "meaning"),
    [
        (
            "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer",
            False,
            OutOfMemoryError,
        ),
        ("CUDA failure 2: out of memory ; GPU=0", False, OutOfMemoryError),
        ("CUDA failure 700: an illegal memory access was encountered", True, DeviceFaultError),
        ("CUDNN failure 3000: CUDNN_STATUS_NOT_SUPPORTED", False, RuntimeError),
    ],
)
def test_cuda_errors_are_told_apart(message, sticks, meaning):
    def synchronize():
        if sticks:
            raise RuntimeError(message)

    with pytest.raises(meaning), explained(synchronize):
        raise RuntimeError(message)


def test_a_gpu_that_is_present_but_unusable_is_an_error(monkeypatch):
    if devices.choose_devices("auto") != ["cpu"]:
        pytest.skip("this machine's GPU works")
    monkeypatch.setattr(devices, "_gpu_is_present", lambda: True)
    for device in ("auto", "cuda", "cuda:0"):
        with pytest.raises(UnavailableError, match=r"can't be used \((cudaError|No module).*--device cpu"):
            devices.open_backend(device)


def test_an_unknown_device_names_the_choices():
    with pytest.raises(UsageError, match="auto, cpu, cuda or cuda:N"):
        devices.choose_devices("gpu")
