"""The same picture gives the same pixels, however it was saved."""

import io
import pickle
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cnnreg.errors import InputError
from cnnreg.images import probe, read_image
from tests.images.reference import LINEAR_GREY, LINEAR_RGB, UPRIGHT, distance, exif, srgb_levels
from tests.support import encode, picture

BILINEAR = Image.Resampling.BILINEAR
FILTERS = [Image.Resampling[name] for name in ("BILINEAR", "BICUBIC", "LANCZOS", "NEAREST")]
FAITHFUL = {
    "JPEG": {"quality": 100, "subsampling": 0},
    "PNG": {},
    "TIFF": {"compression": "tiff_lzw"},
    "WEBP": {"lossless": True},
    "AVIF": {"quality": 100, "subsampling": "4:4:4", "speed": 10},
    "HEIF": {"quality": -1, "chroma": 444},
}
sides = st.integers(1, 64)


def tiff(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


def png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


@given(sides, sides, sides, sides, st.sampled_from(["L", "RGB"]), st.booleans())
def test_an_ordinary_jpeg_gives_exactly_pillows_pixels(
    width, height, new_width, new_height, mode, progressive
):
    data = encode(picture(width, height).convert(mode), "JPEG", progressive=progressive)
    expected = Image.open(io.BytesIO(data)).convert("RGB").resize((new_width, new_height), BILINEAR)
    assert np.array_equal(read_image(data, 64).resized(new_width, new_height), expected)


@settings(max_examples=500)
@given(sides, sides, st.sampled_from(FILTERS), st.sampled_from([1, 1, 1, 6]), st.data())
def test_a_crop_has_exactly_the_pixels_of_the_whole(width, height, resampling, orientation, data):
    new_width, new_height = (data.draw(st.sampled_from([8, 16, 32]) | sides) for _ in range(2))
    left, right = sorted(data.draw(st.sets(st.integers(0, new_width), min_size=2, max_size=2)))
    top, bottom = sorted(data.draw(st.sets(st.integers(0, new_height), min_size=2, max_size=2)))
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    size, file = (new_width, new_height), encode(noise, "JPEG", exif=exif(orientation))
    read = read_image(file, data.draw(st.sampled_from([None, 8])))
    expected = read.resized(*size, resampling)[top:bottom, left:right]
    assert np.array_equal(read.cropped(*size, resampling, (left, top, right, bottom), exact=True), expected)


@given(sides, sides, st.sampled_from(["1", "L", "P", "RGB"]), st.sampled_from(["PNG", "TIFF", "BMP", "GIF"]))
def test_lossless_formats_keep_every_pixel(width, height, mode, format):
    image = picture(width, height).quantize(100).convert(mode)
    if (format, mode) != ("GIF", "RGB"):
        assert np.array_equal(read_image(encode(image, format)).pixels(), image.convert("RGB"))


@pytest.mark.parametrize("orientation", UPRIGHT)
@pytest.mark.parametrize("format", FAITHFUL)
def test_orientation_is_applied_once(format, orientation):
    stored = picture(70, 44)
    header = probe(encode(stored, format, exif=exif(orientation), **FAITHFUL[format]))
    upright = Image.fromarray(UPRIGHT[orientation](np.asarray(stored)))
    assert (header.width, header.height) == upright.size
    assert distance(read_image(header).pixels(), upright) < 1
    assert distance(read_image(header).resized(30, 20), upright.resize((30, 20), BILINEAR)) < 1


def test_png_orientation_counts_after_the_pixels_too():
    data = encode(picture())
    data = data[:-12] + png_chunk(b"eXIf", exif(6).removeprefix(b"Exif\0\0")) + data[-12:]
    assert np.array_equal(read_image(data).pixels(), UPRIGHT[6](np.asarray(picture())))


def test_xmp_turns_a_picture_that_has_no_exif():
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    for data in (encode(picture(), "TIFF", tiffinfo={700: xmp}), encode(picture(), "JPEG", xmp=xmp)):
        assert distance(read_image(data).pixels(), UPRIGHT[6](np.asarray(picture()))) < 3


def test_megabytes_of_metadata_do_not_spoil_a_png():
    data = encode(picture())
    data = data[:33] + png_chunk(b"zTXt", b"History\0\0" + zlib.compress(b"edit " * 10**6)) + data[33:]
    assert np.array_equal(read_image(data).pixels(), picture())


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("tags", [exif(0), exif(9), exif(6)[:20], b"Exif\0\0nonsense"])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_broken_orientation_is_ignored(format, tags):
    assert (
        distance(read_image(encode(picture(), format, exif=tags, **FAITHFUL[format])).pixels(), picture()) < 1
    )


@pytest.mark.parametrize("format", [format for format in FAITHFUL if format != "JPEG"])
def test_transparency_lies_on_white(format):
    image, opacity = picture(), picture(seed=1).convert("L")
    alpha = np.asarray(opacity)[..., None] / 255
    expected = np.asarray(image) * alpha + 255 * (1 - alpha)
    image.putalpha(opacity)
    assert distance(read_image(encode(image, format, **FAITHFUL[format])).pixels(), expected) < 1


@pytest.mark.parametrize(("bits", "channels"), [(1, 1), (2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
def test_a_pngs_transparent_colour_is_white(bits, channels):
    key = 0 if bits == 1 else 2**bits // 3 + 1  # at 16 bits, its two bytes differ
    row = np.repeat([key, 0], 8 * channels)
    packed = int("".join(f"{sample:0{bits}b}" for sample in row), 2).to_bytes(2 * channels * bits)
    data = b"\x89PNG\r\n\x1a\n" + b"".join(
        [
            png_chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 1, bits, channels - 1, 0, 0, 0)),
            png_chunk(b"tRNS", struct.pack(">H", key) * channels),
            png_chunk(b"IDAT", zlib.compress(b"\0" + packed)),
            png_chunk(b"IEND", b""),
        ]
    )
    assert np.array_equal(read_image(data).pixels()[0, :, 0], np.where(row[::channels] == key, 255, 0))


@pytest.mark.parametrize(
    "save",
    [
        lambda grey: imagecodecs.png_encode(grey * np.uint16(257)),
        lambda grey: tiff(grey * np.uint16(257)),
        lambda grey: tiff(grey * np.uint16(257), byteorder=">", compression="zlib"),
        lambda grey: tiff(~(grey * np.uint16(257)), photometric="miniswhite"),
        lambda grey: tiff(grey / np.float32(255)),
        lambda grey: tiff(grey / np.float32(255), byteorder=">", compression="zlib"),
    ],
)
def test_deep_grey_keeps_its_shades(save):
    grey = picture().convert("L")
    assert np.array_equal(read_image(save(np.asarray(grey))).pixels(), grey.convert("RGB"))


@pytest.mark.parametrize(
    "layout", [{}, {"byteorder": ">"}, {"tile": (32, 32)}, {"compression": "zlib"}], ids=str
)
@pytest.mark.parametrize("widen", [np.uint8(1), np.uint16(257)], ids=["8", "16"])
def test_a_tiff_may_store_its_colours_apart(widen, layout):
    planes = np.asarray(picture(70, 44)).transpose(2, 0, 1) * widen
    data = tiff(planes, photometric="rgb", planarconfig="separate", **layout)
    assert np.array_equal(read_image(data).pixels(), picture(70, 44))


@pytest.mark.parametrize(
    ("channels", "kind"),
    [(3, {"photometric": "cielab"}), (2, {"photometric": "minisblack", "extrasamples": [2]})],
)
def test_separate_planes_that_pillow_would_misread_are_refused(channels, kind):
    with pytest.raises(InputError, match="save it interleaved"):
        probe(tiff(np.zeros((channels, 8, 8), np.uint8), planarconfig="separate", **kind))


@pytest.mark.parametrize("kind", [np.int8, np.int16, np.int32, np.float32])
def test_samples_without_a_white_level_are_refused(kind):
    with pytest.raises(InputError, match="no known white level"):
        read_image(tiff(np.full((8, 8), 100, kind)))


@pytest.mark.parametrize("format", FAITHFUL)
def test_a_profile_is_converted_to_srgb(format):
    header = probe(encode(picture(), format, icc_profile=LINEAR_RGB, **FAITHFUL[format]))
    assert (header.plain_jpeg, header.profile) == ((True, LINEAR_RGB) if format == "JPEG" else (False, None))
    assert distance(read_image(header).pixels(), srgb_levels(np.asarray(picture()) / 255)) < 1.5


def test_a_grey_profile_is_converted_to_srgb():
    ramp = Image.linear_gradient("L")
    pixels = read_image(encode(ramp, icc_profile=LINEAR_GREY)).pixels()
    assert distance(pixels, srgb_levels(np.asarray(ramp.convert("RGB")) / 255)) < 1


@pytest.mark.parametrize(
    ("mode", "profile"),
    [
        ("RGB", imagecodecs.cms_profile("srgb")),
        ("RGB", b"nonsense"),
        ("RGB", LINEAR_RGB[:200]),
        ("RGB", LINEAR_GREY),
        ("L", LINEAR_RGB),
        ("CMYK", LINEAR_RGB),
    ],
    ids=["srgb", "nonsense", "cut", "grey for colour", "colour for grey", "colour for inks"],
)
def test_a_profile_that_is_srgb_broken_or_unfitting_is_ignored(mode, profile):
    image = picture().convert(mode)
    header = probe(encode(image, "JPEG", icc_profile=profile))
    assert header.plain_jpeg == (mode != "CMYK")
    assert np.array_equal(read_image(header).pixels(), read_image(encode(image, "JPEG")).pixels())


def test_unusual_jpegs_are_read_but_not_called_plain():
    whole = encode(picture(), "JPEG", **FAITHFUL["JPEG"])
    assert probe(whole).plain_jpeg
    for data in [
        whole + b"\0\0\0\x18ftypmp42" + bytes(999),  # a motion photo
        encode(picture(), "JPEG", keep_rgb=True, quality=100),
        encode(picture().convert("CMYK"), "JPEG", quality=100),
        imagecodecs.jpeg8_encode(np.asarray(picture()), lossless=True),
    ]:
        assert not probe(data).plain_jpeg
        assert distance(read_image(data).pixels(), picture()) < 1
        assert distance(read_image(data, 8).resized(8, 6), picture().resize((8, 6), BILINEAR)) < 3


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_the_first_frame_is_the_picture(format):
    data = encode(picture(), format, save_all=True, append_images=[picture(seed=1)])
    assert (
        distance(read_image(data).pixels(), picture()) < 10 < distance(np.asarray(picture(seed=1)), picture())
    )


@pytest.mark.parametrize(
    ("scale", "reduction"), [(None, 1), (101, 1), (100, 2), (51, 2), (50, 4), (25, 8), (3, 8)]
)
def test_a_reduced_decode_keeps_twice_the_largest_scale(scale, reduction):
    header = probe(encode(picture(800, 400), "JPEG"))
    decoded = read_image(header, scale)
    assert (decoded.width, decoded.height) == (800, 400)
    assert decoded._stored.size == (800 // reduction, 400 // reduction)
    assert header.decoded_pixels(scale) == 800 * 400 // reduction**2


@pytest.mark.parametrize(("format", "options"), [("JPEG", {"progressive": True}), ("PNG", {})])
def test_files_that_are_held_whole_count_whole(format, options):
    assert probe(encode(picture(800, 400), format, **options)).decoded_pixels(25) == 800 * 400


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_reduced_decode_does_not_shift_the_picture(orientation):
    stored = picture(401, 265)  # an eighth of each side is rounded up by seven eighths of a pixel
    data = encode(stored, "JPEG", exif=exif(orientation), **FAITHFUL["JPEG"])
    assert distance(read_image(data, 16).resized(16, 16), read_image(data).resized(16, 16)) < 0.8


def test_a_header_can_be_pickled_and_shared_by_threads():
    data = encode(picture(320, 240), "JPEG", icc_profile=LINEAR_RGB, exif=exif(8))
    scales = [None, 20, 50] * 20
    header = pickle.loads(pickle.dumps(probe(data)))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda scale: read_image(header, scale).resized(15, 20), scales))
    for scale, result in zip(scales, results, strict=True):
        assert np.array_equal(result, read_image(data, scale).resized(15, 20))


def test_reading_a_jpeg_loads_no_other_decoder():
    script = (
        "import sys; from cnnreg.images import read_image; read_image(sys.stdin.buffer.read());"
        "assert not {'pillow_heif', 'PIL.AvifImagePlugin', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], input=encode(picture(), "JPEG"), check=True)
