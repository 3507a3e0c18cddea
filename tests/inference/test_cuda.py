"""The parts of the CUDA path that can be checked without a GPU. The `device` fixture covers the rest."""

import inspect
import io
import itertools
import types

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from msgspec.structs import replace
from PIL import Image, ImageCms, ImageOps

from cnnreg.errors import UnavailableError, UsageError
from cnnreg.service.inference import devices, views
from cnnreg.service.inference.backend import DeviceFaultError, OutOfMemoryError
from cnnreg.service.inference.cuda import layout
from cnnreg.service.inference.cuda.colour import colour_table
from cnnreg.service.inference.cuda.faults import explained
from tests.images.reference import ADOBE_RGB
from tests.support import TINY, picture, run_half_precision, tiny_graph, tiny_weights


@pytest.fixture
def kernel():
    pytest.importorskip("cupy", reason="CuPy is installed only on Linux x86-64")
    from cnnreg.service.inference.cuda import kernel

    return kernel


def run_on_cpu(kernel, monkeypatch, rasters, table, normalization=((1, 1, 1), (0, 0, 0))):
    """The kernel is Python, so call it once for each thread of a grid that overhangs the views."""
    height, width = table[0, views.SIZE]
    table = layout.kernel_table(rasters, table)
    span = {
        "data": (layout.MEMORY_START, True),
        "shape": (layout.MEMORY_LENGTH,),
        "typestr": "|u1",
        "version": 3,
    }
    memory = np.asarray(types.SimpleNamespace(__array_interface__=span))
    result = np.zeros((len(table), height, width, 3), np.float16)
    threads = itertools.product(range(width + 1), range(height + 1), range(len(table)))
    monkeypatch.setattr(kernel, "cp", np)
    for name in ("_weight", "_nearest", "_clipped"):
        monkeypatch.setattr(kernel, name, inspect.unwrap(getattr(kernel, name)))
    monkeypatch.setattr(kernel, "jit", types.SimpleNamespace(grid=lambda _: next(threads)))
    for _ in range((width + 1) * (height + 1) * len(table)):
        kernel.cut_views(memory, table, np.array(normalization, np.float32), result)
    return result


def view(canvas, corner, size, mirror=False, style=0):
    return [0, 0, 1, mirror, *canvas, style, *corner, *size]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("resampling", [Image.Resampling[name.upper()] for name in views.FILTERS])
def test_the_kernel_turns_resizes_crops_and_mirrors_as_pillow_does(
    kernel, monkeypatch, orientation, resampling
):
    images, table, expected, fill = [], [], [], (10, 140, 250)
    style = views.style_of(replace(TINY, fill=fill, interpolation=resampling.name.lower()))
    for shape, canvas, top, left, mirror in [
        ((31, 23), (6, 7), 0, 0, False),
        ((20, 26), (9, 11), 3, 1, True),
        ((3, 2), (8, 9), 2, 2, False),
        ((1, 1), (6, 7), 0, 0, True),
        ((9, 17), (3, 7), -1, 0, False),
        ((17, 9), (8, 4), 1, -2, True),
    ]:
        images.append(np.random.default_rng(orientation).integers(0, 256, (*shape, 3), dtype=np.uint8))
        table.append(view(canvas, (top, left), (6, 7), mirror, style))
        image = Image.fromarray(images[-1])
        image.getexif()[0x0112] = orientation
        resized = ImageOps.exif_transpose(image).resize(canvas[::-1], resampling)
        (crop := Image.new("RGB", (7, 6), fill)).paste(resized, (-left, -top))
        expected.append(np.asarray(ImageOps.mirror(crop) if mirror else crop, int))
    stored = layout.rasters_of(each.__array_interface__ for each in images)
    rasters = layout.upright(stored, np.full(len(images), orientation))
    # Pillow resizes one of these down its columns first, which alone moves Lanczos's pixels by two levels.
    margin = {"nearest": 0, "lanczos": 2}.get(resampling.name.lower(), 1)
    assert np.abs(run_on_cpu(kernel, monkeypatch, rasters, np.array(table)) - expected).max() <= margin


def test_the_kernel_only_normalises_pixels_that_are_already_resized(kernel, monkeypatch):
    pixels = np.asarray(picture(12, 9))[:, :10]  # with padded rows
    rasters, table = (
        layout.rasters_of([pixels.__array_interface__]),
        np.array([view((9, 10), (2, 3), (5, 6))]),
    )
    (cut,) = run_on_cpu(kernel, monkeypatch, rasters, table, normalization=((1, 2, -1), (0, 3, 5)))
    assert (cut == pixels[2:7, 3:9] * np.array([1, 2, -1]) + [0, 3, 5]).all()


def test_the_kernel_converts_colours_as_littlecms_does(kernel, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (24, 24, 3), dtype=np.uint8)
    rasters, colours = layout.rasters_of([pixels.__array_interface__]), colour_table(ADOBE_RGB, grey=False)
    rasters[:, layout.COLOURS] = colours.ctypes.data
    (cut,) = run_on_cpu(kernel, monkeypatch, rasters, np.array([view((24, 24), (0, 0), (24, 24))]))
    own, usual = ImageCms.ImageCmsProfile(io.BytesIO(ADOBE_RGB)), ImageCms.createProfile("sRGB")
    expected = np.asarray(ImageCms.profileToProfile(Image.fromarray(pixels), own, usual), int)
    assert np.abs(expected - pixels).mean() > 5
    assert np.abs(cut - expected).mean() < 0.4


@pytest.mark.filterwarnings("error::RuntimeWarning")  # it would land in a server's log
def test_the_kernel_compiles_for_a_gpu(kernel, monkeypatch):
    from cupy._core import core
    from cupy.cuda import compiler
    from cupyx.jit import _compile, _cuda_types

    arrays = [(np.uint8, 1, False), (np.int64, 2, True), (np.float32, 2, True), (np.float16, 4, True)]
    kinds = tuple(_cuda_types.CArray(np.dtype(dtype), ndim, True, short) for dtype, ndim, short in arrays)
    source = _compile.transpile(
        kernel.cut_views, ['extern "C"', "__global__"], "cuda", kinds, _cuda_types.void
    )
    options = core.assemble_cupy_compiler_options(source.options)
    options = core.add_cupy_include_dirs(core.add_runtime_include_dirs(options))
    monkeypatch.setattr(compiler, "_get_arch_for_options_for_nvrtc", lambda _: ("-arch=sm_90", "cubin"))
    binary, _ = compiler.compile_using_nvrtc(source.code, options)
    assert b"cut_views" in binary


def test_the_half_precision_graph_keeps_its_outputs_and_their_values(tmp_path):
    onnx.save(tiny_graph(tiny_weights(), convolutional=True), tmp_path / "graph")
    pixels = np.asarray(picture())[None]
    exact = ort.InferenceSession(tmp_path / "graph", providers=["CPUExecutionProvider"]).run(
        None, {"pixels": pixels}
    )
    for wanted, got in zip(exact, run_half_precision(tmp_path / "graph", pixels), strict=True):
        assert got.dtype == np.float32
        assert got == pytest.approx(wanted, abs=0.02)


@pytest.mark.parametrize("also_an_input", [False, True])
def test_large_weights_are_halved_and_stay_finite_whatever_reads_them(tmp_path, also_an_input):
    listed = ", float[2000, 1] floor" * also_an_input
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        limited (uint8[1, 1, 2000, 3] pixels {listed}) => (float[1, 1, 2000, 3] raised) {{
            levels = Cast<to = 1>(pixels)
            raised = Max(levels, floor)
        }}""")
    floor = np.arange(2000, dtype=np.float32)[:, None] * 64
    model.graph.initializer.append(onnx.numpy_helper.from_array(floor, "floor"))
    onnx.save(model, tmp_path / "graph")
    (raised,) = run_half_precision(tmp_path / "graph", np.zeros((1, 1, 2000, 3)))
    assert raised[0, 0, :, :1].tolist() == floor.clip(0, 65504).tolist()


@pytest.mark.parametrize(
    ("message", "sticks", "meaning"),
    [
        (
            "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer",
            False,
            OutOfMemoryError,
        ),
        ("CUDA failure 2: out of memory ; GPU=0", False, OutOfMemoryError),
        ("CUBLAS failure 3: the resource allocation failed ; GPU=0", False, OutOfMemoryError),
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
