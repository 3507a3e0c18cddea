"""JPEG: a parser for its markers, which costs a tenth of Pillow's, and decoding by Pillow's libjpeg."""

import re
import struct
from contextlib import suppress
from itertools import product

from PIL import Image

from cnnreg.errors import InputError
from cnnreg.images.formats import ENDLESS_HEADER, corrupt, truncated
from cnnreg.images.header import Header
from cnnreg.images.limits import MAX_HEADER_JUNK, MAX_PIXELS, check_size
from cnnreg.images.orientation import parse_orientation

_SOS, _APP1, _APP2, _APP14 = 0xDA, 0xE1, 0xE2, 0xEE
_FRAMES = frozenset({*range(0xC0, 0xD0), 0xDE} - {0xC4, 0xC8, 0xCC})
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_PROGRESSIVE_FRAMES = (0xC2, 0xC6, 0xCA, 0xCE)
_WITHOUT_LENGTH = frozenset({0xC8, *range(0xD0, 0xDA), *range(0xF0, 0xFE)})
_SKIPPED = frozenset(range(0xC0, 0xFF)) - _FRAMES - _WITHOUT_LENGTH - {_SOS, _APP1, _APP2, _APP14}
_MOST_SEGMENTS = 50_000

_EXIF, _XMP, _ICC = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0", b"ICC_PROFILE\0"
_START_OF_SCAN, END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[^\x00\xff]")
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_SEGMENT = struct.Struct(">BBH").unpack_from  # 0xFF, the marker, the length
_FRAME = struct.Struct(">BHHB").unpack_from  # bits, height, width, components

# Each component's factors, across and down: grey, or luma over chroma.
_USUAL_SAMPLING = {
    bytes([luma, *chroma]) for luma in b"\x11\x21\x12\x22\x41\x42" for chroma in (b"", b"\x11\x11")
}
_MODES = {1: ("L", "L"), 3: ("RGB", "RGB"), 4: ("CMYK", "CMYK;I")}  # Adobe stores inks inverted
_MIDDLE_GREY = {127, 128}
_MAX_SCANNED_PIXELS = 100 * MAX_PIXELS
_SHORTEST_SCAN = 10  # bytes
_MOST_PIXELS_A_BYTE = 8 * 64  # a block of 64 takes a bit at least
_ZEROS_KEPT = 2  # bytes that may end a scan; further zeros are those of a broken download
_NOISE = bytes(range(0xA5, 0xFF)) + bytes(range(0xA5))  # no zeros first: libjpeg pads a cut scan with those
# What a cut scan would read as picture, after whichever restart marker it awaits.
_FILLER = b"".join(_NOISE + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8)) + _NOISE


def read_header(data: bytes) -> Header:
    """Parse a JPEG, or the first picture of an MPO file, up to its first scan. Raises InputError."""
    frame = exif = xmp = b""
    icc_chunks: list[bytes] = []
    coding, untransformed = 0, False
    at, junk_left = 2, MAX_HEADER_JUNK
    try:
        for _ in range(_MOST_SEGMENTS):
            prefix, marker, length = _SEGMENT(data, at)
            if marker in _SKIPPED and prefix == 0xFF:
                at += 2 + length
            elif prefix != 0xFF or marker == 0 or marker == 0xFF:
                found = _next_marker(data, at, junk_left)
                at, junk_left = found, junk_left - (found - at)
            elif marker in _WITHOUT_LENGTH:
                at += 2
            else:
                body = data[at + 4 : at + 2 + length]
                at += 2 + length
                if marker == _SOS:
                    break
                if marker in _FRAMES:
                    coding, frame = marker, body
                elif marker == _APP1:
                    if body.startswith(_EXIF):
                        exif += body[len(_EXIF) :]
                    elif body.startswith(_XMP):
                        xmp = body
                elif marker == _APP2:
                    if body.startswith(_ICC) and not frame:
                        icc_chunks.append(body[len(_ICC) :])
                elif marker != _APP14:
                    raise corrupt("JPEG", "no marker found")
                elif body.startswith(b"Adobe") and len(body) > 11:
                    untransformed = body[11] == 0
        else:
            raise corrupt("JPEG", ENDLESS_HEADER)
    except struct.error:
        raise truncated("JPEG") from None

    width, height, components = _frame_size(frame)
    closed = data[-2:] == END_OF_IMAGE and at < len(data)
    single_scan = coding not in _PROGRESSIVE_FRAMES and length == 6 + 2 * components
    if not closed and len(data) - at < width * height // _MOST_PIXELS_A_BYTE:
        raise truncated("JPEG")
    if not single_scan:
        _check_scans(data, at, width * height)
    plain = (
        closed
        and coding in _HUFFMAN_FRAMES
        and frame[7::3] in _USUAL_SAMPLING
        and (components == 1 or not (untransformed or frame[6] == ord("R")))  # or it stores RGB
    )
    orientation = parse_orientation(exif, xmp) if exif or xmp else 1
    if orientation > 4:
        width, height = height, width
    profile = _profile(icc_chunks) if icc_chunks else None
    # Lossless JPEG has its predictor in this byte. libjpeg can't decode that kind at reduced size.
    reducible = data[at - 3] == 0
    fixed = 0 if single_scan else _coefficient_bytes(frame[7::3], width * height)
    return Header(
        data,
        "JPEG",
        width,
        height,
        orientation,
        plain,
        profile,
        components,
        at,
        single_scan,
        reducible,
        fixed,
    )


def _coefficient_bytes(sampling: bytes, pixels: int) -> int:
    """Between scans, libjpeg keeps two bytes for each sample of the whole picture."""
    samples = [(factors >> 4) * (factors & 15) for factors in sampling]
    return 2 * pixels * sum(samples) // max(1, *samples)


def _next_marker(data: bytes, at: int, junk_left: int) -> int:
    """The offset of the first marker after some junk or padding."""
    end = at + junk_left
    first = data.find(0xFF, at, end)  # far quicker over zeros than the pattern
    if first >= 0 and (marker := _MARKER.search(data, first, end)):
        return marker.start()
    raise corrupt("JPEG", ENDLESS_HEADER) if end < len(data) else truncated("JPEG")


def _frame_size(frame: bytes) -> tuple[int, int, int]:
    """A frame header's width, height and number of components, checked against the limits."""
    if len(frame) < 9 or len(frame) != 6 + 3 * frame[5]:
        raise corrupt("JPEG", "its frame header is missing or damaged")
    bits, height, width, components = _FRAME(frame)
    if bits != 8 or components not in _MODES or not (width and height):
        raise corrupt("JPEG", f"it has {width}×{height} pixels of {components} components and {bits} bits")
    check_size(width, height)
    return width, height, components


def _check_scans(data: bytes, scan_start: int, pixels: int) -> None:
    """Refuse too many scans, as one of a few bytes costs a pass over the image. Encoders write about ten."""
    most = _MAX_SCANNED_PIXELS // pixels
    if len(data) > most * _SHORTEST_SCAN and data.count(_START_OF_SCAN, scan_start) > most:
        raise InputError(f"the JPEG file has over {most} scans, too many for its size; save it again")


def _profile(chunks: list[bytes]) -> bytes | None:
    """Join an ICC profile's chunks, unless some are missing. Each begins with its number and their count."""
    chunks.sort()
    if len(chunks[0]) < 2 or chunks[0][1] != len(chunks):
        return None
    return b"".join([chunk[2:] for chunk in chunks])


def decode(header: Header, reduction: int) -> Image.Image:
    """Decode the picture with each side divided by `reduction`, and refuse one whose data runs out.

    A whole picture needs no end marker: cameras lose it, and phones put metadata or a video in its place.
    """
    data = header.data
    if data.endswith(END_OF_IMAGE):
        with suppress(ValueError):  # that marker may close a trailer, in which libjpeg met other markers
            return _decode_closed(header, data, reduction)
    end = _end_of_scans(header)
    if data.startswith(END_OF_IMAGE, end):
        return _decode_closed(header, data[: end + 2], reduction)
    scans = data[: min(end, len(data[:end].rstrip(b"\0")) + _ZEROS_KEPT)].rstrip(b"\xff")
    image = _decompress(header, scans + END_OF_IMAGE, reduction)
    if _reads_on(header, scans, image, reduction):
        raise truncated("JPEG")
    return image


def _decode_closed(header: Header, data: bytes, reduction: int) -> Image.Image:
    image = _decompress(header, data, reduction)
    # libjpeg paints missing data grey, and Pillow doesn't pass its warning on.
    corner = image.getpixel((-1, -1))
    if _MIDDLE_GREY.issuperset(corner if isinstance(corner, tuple) else [corner]):
        scan, least = data[: _end_of_scan(data, header.scan_start)], 8 if header.reducible else 1
        if _reads_on(header, scan, _decompress(header, scan + END_OF_IMAGE, least), least):
            raise InputError("the JPEG file is truncated or corrupt: part of the picture is missing")
    return image


def _decompress(header: Header, data: bytes, reduction: int) -> Image.Image:
    width, height = header.stored_size
    mode, stored_mode = _MODES[header.components]
    image = Image.new(mode, (-(-width // reduction), -(-height // reduction)), None)
    image.frombytes(data, "jpeg", stored_mode, "", reduction, 0)
    return image


def _reads_on(header: Header, scans: bytes, image: Image.Image, reduction: int) -> bool:
    """Whether the last scan is cut. A whole one ignores bytes after it; a cut one reads them as picture."""
    return image != _decompress(header, scans + _FILLER + END_OF_IMAGE, reduction)


def _end_of_scan(data: bytes, start: int) -> int:
    marker = _END_OF_SCAN.search(data, start)
    return marker.start() if marker else len(data)


def _end_of_scans(header: Header) -> int:
    """Where the scan that completes the picture ends, or else the end marker. Raises InputError."""
    data, at = header.data, header.scan_start
    if header.single_scan:
        return _end_of_scan(data, at)
    at, finished = data.rfind(_START_OF_SCAN, 0, at), set[tuple[int, int]]()  # components' coefficients
    with suppress(struct.error, ValueError):
        while len(finished) < 64 * header.components and not data.startswith(END_OF_IMAGE, at):
            _, marker, length = _SEGMENT(data, at)
            if marker == _SOS:
                _, *components, first, last, bits = data[at + 4 : at + 2 + length]
                if bits & 15 == 0:  # no lower bits are left for a later scan
                    finished.update(product(components[::2], range(first, min(last, 63) + 1)))
            at = _end_of_scan(data, at + 2 + length)
        return at
    raise truncated("JPEG")
