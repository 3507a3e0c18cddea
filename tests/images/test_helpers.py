import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from cnnreg.errors import InputError
from cnnreg.images import encode_losslessly, is_junk, read_image
from tests.images.reference import LINEAR_RGB, exif
from tests.support import encode, picture


@pytest.mark.parametrize(
    "path", [".DS_Store", "cats/._1.jpg", "Thumbs.db", "__MACOSX/cats/1.jpg", "a/@eaDir/1.jpg/small.jpg"]
)
def test_junk(path):
    assert is_junk(path)


@pytest.mark.parametrize("path", ["cats/1.jpg", "./_1.jpg", "../thumbs/db.png", "a._b.jpg"])
def test_not_junk(path):
    assert not is_junk(path)


@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "RGBA"), ("PNG", "P"), ("PNG", "I;16"), ("TIFF", "RGB")],
)
def test_an_opened_file_encodes_to_the_same_picture(format, mode):
    image = picture().convert("L" if mode == "I;16" else "RGB").convert(mode)
    data = encode(image, format, exif=exif(6), icc_profile=LINEAR_RGB)
    expected = read_image(data).pixels()
    for opened in (Image.open(io.BytesIO(data)), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))):
        assert np.array_equal(read_image(encode_losslessly(opened)).pixels(), expected)


@pytest.mark.parametrize("tags", [b"Exif\0\0nonsense", exif(6).replace(b"\x01\x12\0\x03", b"\x01\x12\0\x02")])
def test_an_opened_files_broken_orientation_is_ignored(tags):
    opened = Image.open(io.BytesIO(encode(picture(), exif=tags)))
    assert np.array_equal(read_image(encode_losslessly(opened)).pixels(), picture())


def test_an_opened_file_that_cannot_be_read_says_why():
    data = encode(picture())
    with Image.open(io.BytesIO(data)) as closed:
        pass
    for image, message in [(closed, "is closed"), (Image.open(io.BytesIO(data[:200])), "truncated")]:
        with pytest.raises(InputError, match=message):
            encode_losslessly(image)


def test_arrays_keep_their_pixels():
    rgb = np.asarray(picture())[::-1, ::2]
    grey = rgb[..., :1]
    for array, expected in [(rgb, rgb), (grey, grey.repeat(3, 2)), (grey[..., 0], grey.repeat(3, 2))]:
        assert np.array_equal(read_image(encode_losslessly(array)).pixels(), expected)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((8, 8, 3)), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), r"not \[3, 8, 8\]"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
    ],
)
def test_arrays_that_are_no_image(array, message):
    with pytest.raises(InputError, match=message):
        encode_losslessly(array)
