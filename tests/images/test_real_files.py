"""Files as cameras and editors save them, against decoders other than Pillow's."""

import csv
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage.color import lab2xyz

from cnnreg.images import probe, read_image
from tests.images.generated import GENERATED
from tests.images.reference import UPRIGHT
from tests.photos import PHOTOS
from tests.support import SHARED_DATA

FILES = sorted(f"{path.parent.name}/{path.name}" for path in SHARED_DATA.glob("formats/*/*.*")) or GENERATED
XYZ_D50_TO_SRGB = np.array([[3.1339, -1.6169, -0.4906], [-0.9788, 1.9161, 0.0335], [0.0719, -0.229, 1.4052]])
YCBCR_TO_RGB = np.array([[1, 0, 1.402], [1, -0.344136, -0.714136], [1, 1.772, 0]])


def jpeg(path):
    return imagecodecs.jpeg8_decode(path.read_bytes())


def tiff(path):
    with tifffile.TiffFile(path) as file:
        page = file.pages[0]
        samples = page.asarray()
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            return page.colormap.T[samples.astype(int)]
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
            return ~samples
        if page.photometric == tifffile.PHOTOMETRIC.CIELAB:
            lab = np.dstack([samples[..., 0] / 2.55, samples[..., 1:].view(np.int8)])
            light = (lab2xyz(lab, illuminant="D50") @ XYZ_D50_TO_SRGB.T).clip(0, 1)
            return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
        if tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
            return (samples[..., :3] + (65535.0 - samples[..., 3:])) / 65535
        return samples[..., :3] if tifffile.EXTRASAMPLE.UNSPECIFIED in page.extrasamples else samples


def gif(path):
    return imagecodecs.gif_decode(path.read_bytes(), index=0)


def bmp(path):
    data = path.read_bytes()
    start, _, width, height, _, bits, compression = struct.unpack_from("<IIiiHHI", data, 10)
    if compression not in (1, 2):
        return imagecodecs.bmp_decode(data)

    def unpack(packed):
        return packed if bits == 8 else [half for byte in packed for half in divmod(byte, 16)]

    # imagecodecs lacks run-length coding.
    rows, at = [[]], start
    while (pair := data[at : at + 2]) != b"\0\1":
        count, value = pair
        at += 2
        if count:
            rows[-1] += unpack([value] * count)[:count]
        elif value:
            length = (value * bits + 15) // 16 * 2
            rows[-1] += unpack(data[at : at + length])[:value]
            at += length
        else:
            rows.append([])
    palette = np.frombuffer(data[54:start], np.uint8).reshape(-1, 4)[:, 2::-1]
    return palette[[row[:width] for row in reversed(rows[:height])]]


def heic(path):
    """FFmpeg's samples, which owe nothing to libheif. Its conversion to RGB would vary with the CPU."""
    av = pytest.importorskip("av")

    def planes(index):
        with av.open(path) as file:
            frame = next(file.decode(video=index))
        bits = frame.format.components[0].bits
        rows = (
            np.frombuffer(each, "u2" if bits > 8 else "u1").reshape(each.height, -1) for each in frame.planes
        )
        return [
            row[:, : each.width] / (2**bits - 1) for row, each in zip(rows, frame.planes, strict=True)
        ], bits

    with av.open(path) as file:
        primary = next(
            each.index for each in file.streams if each.disposition & av.stream.Disposition.default
        )
    (samples, *chroma), bits = planes(primary)
    if chroma:  # these files are 4:2:0, full-range BT.601
        blue, red = (plane.repeat(2, 0).repeat(2, 1) - 2 ** (bits - 1) / (2**bits - 1) for plane in chroma)
        samples = (np.dstack([samples, blue, red]) @ YCBCR_TO_RGB.T).clip(0, 1)
    return np.dstack([samples, *planes(primary + 1)[0]]) if "RGBA" in path.name else samples


DECODERS = {
    ".jpg": jpeg,
    ".jpeg": jpeg,
    ".mpo": jpeg,
    ".png": lambda path: imagecodecs.png_decode(path.read_bytes()),
    ".webp": lambda path: imagecodecs.webp_decode(path.read_bytes(), index=0),
    ".avif": lambda path: imagecodecs.avif_decode(path.read_bytes()),
    ".avifs": lambda path: imagecodecs.avif_decode(path.read_bytes())[0],
    ".tif": tiff,
    ".tiff": tiff,
    ".gif": gif,
    ".bmp": bmp,
    ".heic": heic,
    ".heif": heic,
}


def expected_pixels(path, notes):
    samples = DECODERS[path.suffix.lower()](path)
    samples = np.atleast_3d(samples / (np.iinfo(samples.dtype).max if samples.dtype.kind == "u" else 1.0))
    inks = "YCCK" in notes or "CMYK" in notes
    if inks:
        samples = 1 - samples  # Adobe stores them inverted
    elif samples.shape[2] in (2, 4):
        samples = samples[..., :-1] * samples[..., -1:] + 1 - samples[..., -1:]
    if "icc=" in notes:
        with Image.open(path) as image:
            profile = image.info["icc_profile"]
        levels = (samples * 255).round().astype(np.uint8)
        srgb = imagecodecs.cms_profile("srgb")
        space = "cmyk" if inks else "rgb"
        samples = (
            imagecodecs.cms_transform(levels, profile, srgb, colorspace=space, outcolorspace="rgb") / 255
        )
    elif inks:
        samples = (1 - samples[..., :3]) * (1 - samples[..., 3:])
    orientation = int(notes.partition("orientation=")[2][:1] or 1)
    return UPRIGHT[orientation](np.broadcast_to(samples * 255, (*samples.shape[:2], 3)))


@pytest.mark.parametrize("name", FILES)
def test_reads_as_another_decoder_does(formats, name):
    with (formats / "MANIFEST.csv").open() as file:
        notes = {row["file"]: row["notes"] for row in csv.DictReader(file)}[name]
    path = formats / name
    expected, header = expected_pixels(path, notes), probe(path.read_bytes())
    assert (header.height, header.width, 3) == expected.shape
    difference = np.abs(read_image(header).pixels() - expected)
    assert difference.mean() < 1, (difference.mean(), difference.max())
    assert difference.max() <= (10 if "Lab" in path.name else 3)  # Little CMS interpolates Lab from a table


def test_all_eight_orientations_show_one_scene(formats):
    paths = sorted(formats.glob("orientation/*.jpg"))
    scenes = np.array([read_image(path.read_bytes(), 64).resized(96, 64) for path in paths], float)
    assert len(scenes) == 8
    assert np.abs(scenes - scenes[0]).mean(axis=(1, 2, 3)).max() < 2  # each bears its own digit


def srgb_photos():
    if not SHARED_DATA.is_dir():
        return [path for path in PHOTOS if path.name in ("china.jpg", "flower.jpg", "retina.jpg")]
    with (SHARED_DATA / "imagenet/reference.csv").open() as file:
        return sorted({SHARED_DATA / "imagenet" / row["file"] for row in csv.DictReader(file)})[::3]


def test_srgb_photos_give_exactly_pillows_pixels():
    paths = srgb_photos()
    assert len(paths) >= 3
    for path in paths:
        header = probe(path.read_bytes())
        with Image.open(path) as image:
            expected = image.convert("RGB").resize((341, 256), Image.Resampling.BILINEAR)
        assert header.plain_jpeg
        assert np.array_equal(read_image(header).resized(341, 256), expected)
