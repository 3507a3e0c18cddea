"""A bad file gets its own clear error, and never yields part of a picture."""

import functools
import io
import pickle
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cnnreg.errors import InputError
from cnnreg.images import MAX_BYTES, probe, read_image
from tests.images.reference import exif
from tests.support import encode, picture

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

KINDS = {
    "jpeg": ("JPEG", {"exif": exif(6)}),
    "progressive": ("JPEG", {"progressive": True}),
    "restarts": ("JPEG", {"restart_marker_rows": 1}),
    "png": ("PNG", {}),
    "webp": ("WEBP", {}),
    "avif": ("AVIF", {"speed": 10}),
    "heic": ("HEIF", {}),
    "tiff": ("TIFF", {}),
    "lzw": ("TIFF", {"compression": "tiff_lzw"}),
    "bmp": ("BMP", {}),
    "gif": ("GIF", {}),
}


@functools.cache
def sample(kind):
    format, options = KINDS[kind]
    return encode(picture(128, 96), format, **options)


def outcome(data):
    """The pixels, or None after a clear error."""
    try:
        return read_image(data).resized(32, 24)
    except InputError as error:
        message = str(error)
    assert message.isprintable()
    return None


def test_an_empty_file():
    with pytest.raises(InputError, match="the file is empty"):
        probe(b"")


@pytest.mark.parametrize(
    "data",
    [b"<html>404</html>", b"BMW price list, spring edition", b"%PDF-1.7", b"\0\0\0\x18ftypmp42" + bytes(50)]
    + [encode(picture(), format) for format in ("EPS", "PPM", "ICO", "JPEG2000", "PCX")],
    ids=lambda data: repr(data[:4]),
)
def test_a_file_that_is_no_image_or_whose_decoder_is_off(data):
    with pytest.raises(InputError, match=r"not an image in a supported format \(JPEG, PNG"):
        probe(data)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_a_truncated_file_is_called_so(kind, share):
    data = sample(kind)
    with pytest.raises(InputError, match="is truncated"):
        read_image(data[: int(len(data) * share)])


def test_so_is_a_tiff_whose_directory_comes_first_and_a_gif_cut_in_its_palette():
    strips, tiles = io.BytesIO(), io.BytesIO()
    tifffile.imwrite(strips, np.asarray(picture()), compression="zlib")
    tifffile.imwrite(tiles, np.asarray(picture()), compression="zlib", tile=(16, 16))
    for data in (strips.getvalue()[:-100], tiles.getvalue()[:-100], sample("gif")[:100]):
        with pytest.raises(InputError, match="is truncated"):
            read_image(data)


@pytest.mark.parametrize("kind", ["jpeg", "progressive", "png"])
def test_zeros_do_not_complete_a_truncated_file(kind):
    data = sample(kind)
    with pytest.raises(InputError, match="is truncated"):
        read_image(data[: len(data) * 2 // 3].ljust(4 * len(data), b"\0"))


def test_a_png_needs_all_its_pixels_but_no_end_chunk():
    noise = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    data = encode(Image.fromarray(noise))
    for missing in (12, 7):
        assert np.array_equal(read_image(data[:-missing]).pixels(), noise)
    with pytest.raises(InputError, match="is truncated"):
        read_image(data[: data.rindex(b"IDAT") - 4])


def test_a_png_without_its_end_chunk_may_end_with_other_chunks_or_padding():
    upright = np.asarray(picture())
    chunk = b"eXIf" + exif(3).removeprefix(b"Exif\0\0")
    turned = (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
    data = encode(Image.fromarray(upright))
    pixels, end = data[:-12], data[-12:]
    assert np.array_equal(read_image(pixels + turned).pixels(), read_image(pixels + turned + end).pixels())
    for tail in (bytes(500), b"\r\n", turned[:6]):
        assert np.array_equal(read_image(pixels + tail).pixels(), upright)


def test_a_thumbnails_end_marker_does_not_complete_a_jpeg():
    data = encode(picture(128, 96), "JPEG", exif=exif(1) + encode(picture(8, 8), "JPEG"))
    with pytest.raises(InputError, match="is truncated"):
        read_image(data[:-200])


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"progressive": True}], ids=str)
@pytest.mark.parametrize("scale", [None, 8])
def test_an_end_marker_does_not_complete_a_jpeg(mode, options, scale):
    data = encode(picture(128, 96).convert(mode), "JPEG", **options)
    with pytest.raises(InputError, match="is truncated"):
        read_image(data[: data.index(b"\xff\xda") + 40] + b"\xff\xd9", scale)


@given(st.integers(1, 64), st.integers(1, 64), st.sampled_from(["jpeg", "restarts", "progressive"]))
def test_a_picture_that_is_really_grey_is_whole(width, height, kind):
    data = encode(Image.new("RGB", (width, height), (128, 128, 128)), "JPEG", **KINDS[kind][1])
    assert (read_image(data).pixels() == 128).all()


def test_a_corrupt_file_is_called_so():
    png, jpeg = sample("png"), sample("jpeg")
    for data in [
        png[:-30] + bytes(5) + png[-25:],
        jpeg.replace(b"\xff\xc0\0\x11\x08", b"\xff\xc0\0\x11\x07"),
    ]:
        with pytest.raises(InputError, match="is corrupt"):
            read_image(data)


def test_libtiff_prints_nothing_of_its_own(capfd):
    data = sample("lzw")
    with pytest.raises(InputError, match="is corrupt"):
        read_image(data[:100] + b"\xff" * 100 + data[200:])
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("kind", KINDS)
@given(st.data())
def test_any_prefix_gives_the_whole_picture_or_an_error(kind, data):
    whole = sample(kind)
    pixels = outcome(whole[: -data.draw(st.integers(1, len(whole)))])
    assert pixels is None or np.array_equal(pixels, outcome(whole))


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(st.tuples(st.integers(0, 400) | st.integers(0, 40_000), st.integers(0, 255)), max_size=4))
def test_damaged_bytes_give_a_picture_or_an_error(kind, changes):
    data = bytearray(sample(kind))
    for position, value in changes:
        data[position % len(data)] = value
    pixels = outcome(bytes(data))
    assert pixels is None or pixels.shape == (24, 32, 3)


def claiming(kind, width, height):
    """A small file whose header claims this size."""
    data = bytearray(sample(kind))
    if kind in ("jpeg", "progressive"):
        struct.pack_into(">HH", data, data.index(b"\0\x11\x08") + 3, height, width)
    elif kind == "png":
        struct.pack_into(">II", data, 16, width, height)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    elif kind == "bmp":
        struct.pack_into("<II", data, 18, width, height)
    elif kind == "gif":
        struct.pack_into("<HH", data, 6, width, height)
    elif kind == "webp":
        struct.pack_into("<HH", data, 26, width, height)
    elif kind == "tiff":
        struct.pack_into("<I", data, 18, width)
        struct.pack_into("<I", data, 30, height)
    else:
        struct.pack_into(">II", data, data.index(b"ispe") + 8, width, height)
    return bytes(data)


@pytest.mark.parametrize("kind", ["jpeg", "png", "bmp", "gif", "webp", "tiff", "avif", "heic"])
def test_the_header_settles_the_size_limits(kind):
    with pytest.raises(InputError, match="over the limit of 256 megapixels"):
        probe(claiming(kind, 16_002, 16_000))
    with pytest.raises(InputError, match="over the aspect ratio limit of 64:1"):
        probe(claiming(kind, 64 * 96 + 2, 96))
    assert probe(claiming(kind, 64 * 96, 96)).decoded_pixels() == 64 * 96 * 96


def test_the_byte_limit():
    data = sample("jpeg").ljust(MAX_BYTES, b"\0")
    assert probe(data).format == "JPEG"
    with pytest.raises(InputError, match="over the limit of 64 MiB"):
        probe(data + b"\0")


def test_a_huge_jpeg_of_endless_scans_is_refused():
    data = claiming("progressive", 16_000, 16_000)
    assert probe(data).width == 16_000
    with pytest.raises(InputError, match="over 100 scans"):
        probe(data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 100 + data[-2:])


@pytest.mark.parametrize(("kind", "start"), [("jpeg", 20), ("gif", 13)])
def test_an_endless_header_is_not_read_to_its_end(kind, start):
    with pytest.raises(InputError, match="its header doesn't end"):
        probe(sample(kind)[:start].ljust(MAX_BYTES - 1, b"\1") + b";")


def test_an_image_at_the_limit_is_read_without_a_warning():
    data = encode(Image.new("1", (16_000, 16_000), 1), "TIFF", compression="group4")
    script = (
        "import sys; from cnnreg.images import read_image;"
        "print(read_image(sys.stdin.buffer.read()).resized(2, 2).min())"
    )
    done = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True)
    assert (done.stdout, done.stderr) == (b"255\n", b"")


def test_the_host_programs_limits_and_warnings_stay_its_own():
    script = """
import io, pickle, sys, warnings
import numpy, pytest
from PIL import Image, PngImagePlugin

warnings.simplefilter("error")
Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, filters = 100, 10, list(warnings.filters)
from cnnreg.images import read_image

*large, wordy, damaged = files = pickle.load(sys.stdin.buffer)
assert [read_image(data).width for data in files] == [128, 128, 128, 8, 8]
assert (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, warnings.filters) == (100, 10, filters)
for data in large:
    pytest.raises(Image.DecompressionBombError, Image.open, io.BytesIO(data))
pytest.raises(ValueError, Image.open, io.BytesIO(wordy))
pytest.raises(UserWarning, Image.open(io.BytesIO(damaged)).getexif)
"""
    files = [encode(picture(128, 96), "GIF", disposal=2), sample("webp"), sample("tiff")]
    files += [encode(picture(8, 8), icc_profile=bytes(99)), encode(picture(8, 8), exif=exif(6)[:20])]
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(files), capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
