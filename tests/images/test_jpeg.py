"""Our JPEG parser, against Pillow's."""

import io
import random
import struct

import msgspec
import numpy as np
import pytest
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from cnnreg.errors import InputError
from cnnreg.images import Header, probe, read_image
from tests.images.reference import LINEAR_RGB, UPRIGHT, exif
from tests.photos import PHOTOS
from tests.support import encode, picture

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

XMP = b'<x:xmpmeta><rdf:Description tiff:Orientation="%d"/></x:xmpmeta>'
SAMSUNG_FIELD = b"\0\0\1\x0a\x0e\0\0\0Image_UTC_Data1500000000000"
SAMSUNG_INDEX = b"SEFH" + bytes(32) + b"SEFT"


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def with_segments(data, *segments):
    return data[:2] + b"".join(segments) + data[2:]


def assert_agrees_with_pillow(header):
    file = JpegImageFile(io.BytesIO(header.data))
    assert (header.stored_size, header.grey) == (file.size, file.mode == "L")
    assert (header.profile, header.scan_start) == (file.info.get("icc_profile"), file.fp.tell())
    assert not (header.single_scan and "progressive" in file.info)
    stated = file.getexif().get(ExifTags.Base.Orientation)
    assert header.orientation == (stated if stated in UPRIGHT else 1)


def random_jpeg(rng):
    options = {"progressive": rng.random() < 0.3, "subsampling": rng.randrange(3)}
    tags = Image.Exif()
    tags.endian = rng.choice("<>")
    tags[ExifTags.Base.ImageWidth] = rng.choice([0x0112, 0x1201])  # looks like the orientation's tag
    tags[ExifTags.Base.Make] = "camera" * rng.randrange(9)
    if rng.random() < 0.7:
        tags[ExifTags.Base.Orientation] = rng.randrange(10)
    extras = {
        "exif": tags.tobytes(),
        "xmp": XMP % rng.randrange(10),
        "icc_profile": rng.choice([LINEAR_RGB, rng.randbytes(150_000)]),
        "comment": rng.randbytes(20),
        "restart_marker_rows": 1,
    }
    options |= {name: value for name, value in extras.items() if rng.random() < 0.5}
    image = picture(rng.randint(8, 70), rng.randint(8, 70)).convert(rng.choice(["L", "RGB", "CMYK"]))
    return encode(image, "JPEG", **options)


def test_real_files_parse_as_pillow_parses_them(formats):
    paths = [*PHOTOS, *formats.glob("*/*")]
    files = [data for path in paths if (data := path.read_bytes()).startswith(b"\xff\xd8")]
    assert len(files) > 20
    for data in files:
        assert_agrees_with_pillow(probe(data))


def test_generated_files_parse_as_pillow_parses_them():
    rng = random.Random(0)
    for _ in range(400):
        assert_agrees_with_pillow(probe(random_jpeg(rng)))


def test_a_damaged_header_gives_pillows_pixels_or_an_error():
    rng, outcomes = random.Random(1), {"read": 0, "refused": 0}
    for _ in range(1500):
        mode = rng.choice(["L", "RGB", "CMYK"])
        data = bytearray(encode(picture(40, 24).convert(mode), "JPEG", progressive=rng.random() < 0.3))
        at = rng.randrange(3, data.index(b"\xff\xda") + 8)
        at = rng.choice([at, data.rfind(b"\xff", 2, at + 1) + rng.randrange(1, 10)])
        data[at : at + rng.randrange(3)] = rng.choices([0, 1, 0xFF, rng.randrange(256)], k=rng.randrange(3))
        try:
            pixels = read_image(bytes(data)).pixels()
        except InputError as error:
            pixels, message = None, str(error)
        try:
            expected = JpegImageFile(io.BytesIO(data)).convert("RGB")
        except OSError, SyntaxError:
            assert pixels is None
            outcomes["refused"] += 1
            continue
        if pixels is None:  # what only we refuse
            assert "part of the picture is missing" in message or "over the" in message
        else:
            assert np.array_equal(pixels, expected)
            outcomes["read"] += 1
    assert min(outcomes.values()) > 300


@pytest.mark.parametrize("order", ["<", ">"])
@pytest.mark.parametrize(("kind", "code"), [(3, "H2x"), (4, "I"), (8, "h2x"), (9, "i"), (2, "I")])
def test_an_orientation_of_any_integer_type_counts(order, kind, code):
    tiff = (b"II" if order == "<" else b"MM") + struct.pack(
        f"{order}HIHHHI{code}I", 42, 8, 1, 274, kind, 1, 6, 0
    )
    header = probe(encode(picture(), "JPEG", exif=b"Exif\0\0" + tiff))
    assert header.orientation == (1 if kind == 2 else 6)
    assert_agrees_with_pillow(header)


def test_metadata_in_several_segments_is_joined():
    data, tags = encode(picture(), "JPEG"), exif(8)
    first, second = (segment(0xE2, b"ICC_PROFILE\0" + bytes([n, 2]) + b"%d" % n) for n in (1, 2))
    halves = segment(0xE1, tags[:16]), segment(0xE1, tags[:6] + tags[16:])
    header = probe(with_segments(data, second, *halves, first))
    assert (header.profile, header.orientation) == (b"12", 8)
    assert_agrees_with_pillow(header)
    assert probe(with_segments(data, first)).profile is None


@pytest.mark.parametrize("junk", [b"\0", b"\xff", b"\xff\0", b"\xff\xd0", segment(0xFE, b"")], ids=bytes.hex)
def test_junk_between_segments_is_passed_over_up_to_a_limit(junk):
    data = encode(picture(), "JPEG")
    assert np.array_equal(read_image(data[:20] + junk * 999 + data[20:]).pixels(), read_image(data).pixels())
    with pytest.raises(InputError, match="its header doesn't end"):
        probe(data[:20] + junk * 200_001 + data[20:])


def test_a_file_cut_anywhere_in_its_header_is_called_truncated():
    data = encode(picture(), "JPEG", exif=exif(6), icc_profile=LINEAR_RGB)
    for length in range(3, data.index(b"\xff\xda") + 20):
        with pytest.raises(InputError, match="is truncated"):
            probe(data[:length])


TRAILERS = {
    "nothing": b"",
    "half a marker": b"\xff",
    "zeros": bytes(5000),
    "metadata": SAMSUNG_FIELD + SAMSUNG_INDEX,
    "video": SAMSUNG_FIELD + random.Random(2).randbytes(300_000) + SAMSUNG_INDEX,
    "another maker's video": b"\0\0\0\x18ftypmp42" + random.Random(3).randbytes(300_000),
    "preview": encode(picture(16, 16), "JPEG"),
}


@pytest.mark.parametrize("trailer", TRAILERS)
@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"progressive": True}], ids=str)
def test_a_whole_picture_needs_no_end_marker(trailer, options):
    whole, trailer = encode(picture(320, 80), "JPEG", **options), TRAILERS[trailer]
    for data in (whole + trailer, whole[:-2] + trailer):
        assert np.array_equal(read_image(data).pixels(), Image.open(io.BytesIO(whole)))
    with pytest.raises(InputError, match=r"is (truncated|corrupt)"):
        read_image(whole[: len(whole) // 2] + trailer)


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"progressive": True}], ids=str)
def test_without_an_end_marker_a_cut_anywhere_is_noticed(options):
    whole = encode(picture(32, 32), "JPEG", **options)
    expected = Image.open(io.BytesIO(whole))
    for length in range(whole.index(b"\xff\xda") + 14, len(whole) - 2):
        try:
            pixels = read_image(whole[:length]).pixels()
        except InputError as error:
            assert "is truncated" in str(error)  # noqa: PT017
        else:
            assert np.array_equal(pixels, expected)


def test_a_header_is_a_message():
    header = probe(encode(picture(), "JPEG", icc_profile=LINEAR_RGB, exif=exif(6)))
    copy = msgspec.msgpack.decode(msgspec.msgpack.encode(header), type=Header)
    assert np.array_equal(read_image(copy).pixels(), read_image(header).pixels())
