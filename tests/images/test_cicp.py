"""An sRGB picture, saved in another colour space that only CICP codes name, reads back as itself."""

import struct

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from cnnreg.images import read_image
from tests.images.reference import LINEAR_RGB, distance, srgb_levels
from tests.support import encode, picture

# From linear sRGB, as ITU-R BT.2087 and the Display P3 profile give them.
MATRICES = {
    1: np.eye(3),
    9: np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]),
    12: np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]),
}


def pq(light):
    power = (light * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(light):
    shown = light * 203 / 1000
    scene = shown * (shown @ [0.2627, 0.678, 0.0593]).clip(1e-9)[..., None] ** (-0.2 / 1.2)
    bright = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


CURVES = {8: lambda light: light, 13: lambda light: srgb_levels(light) / 255, 16: pq, 18: hlg}


def stored(light, primaries, transfer):
    return (255 * CURVES[transfer](light @ MATRICES[primaries].T)).round().astype(np.uint8)


def avif(pixels, primaries, transfer):
    return imagecodecs.avif_encode(pixels, level=100, speed=10, primaries=primaries, transfer=transfer)


def heic(pixels, primaries, transfer):
    codes = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 0}
    return encode(Image.fromarray(pixels), "HEIF", quality=-1, chroma=444, **codes)


def light_of(image):
    return np.interp(np.asarray(image), srgb_levels(steps := np.linspace(0, 1, 9999)), steps)


@pytest.mark.parametrize("save", [avif, heic])
@pytest.mark.parametrize(("primaries", "transfer"), [(1, 13), (12, 13), (9, 13), (1, 8), (9, 16), (9, 18)])
def test_the_codes_are_converted_to_srgb(save, primaries, transfer):
    image = picture(320, 240)
    pixels = stored(light_of(image), primaries, transfer)
    assert (primaries, transfer) == (1, 13) or distance(pixels, image) > 3
    assert distance(read_image(save(pixels, primaries, transfer)).pixels(), image) < 1.5


def test_a_highlight_keeps_its_hue():
    orange = np.full((16, 16, 3), [1, 0.5, 0.2])
    assert distance(read_image(avif(stored(4 * orange, 9, 16), 9, 16)).pixels(), srgb_levels(orange)) < 3


def test_a_profile_outranks_the_codes():
    data = encode(picture(), "AVIF", quality=100, subsampling="4:4:4", speed=10, icc_profile=LINEAR_RGB)
    at = data.index(b"nclx") + 4
    data = data[:at] + struct.pack(">HH", 9, 16) + data[at + 4 :]
    assert distance(read_image(data).pixels(), srgb_levels(np.asarray(picture()) / 255)) < 1.5


def test_codes_that_are_not_the_primary_images_are_ignored():
    pixels = np.asarray(picture())
    data = bytearray(avif(pixels, 9, 16))
    last = data.index(b"ipma") + 14 + data[data.index(b"ipma") + 14]
    data[last] = 0  # the association with `colr`
    assert distance(read_image(bytes(data)).pixels(), pixels) < 1
