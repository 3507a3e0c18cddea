"""EXIF's eight orientations."""

import re
import struct

from PIL import ExifTags, Image

TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_ORIENTATION_TAGS = {"<": b"\x12\x01", ">": b"\x01\x12"}
_INTEGER_TYPES = {3: "H", 4: "I", 6: "b", 8: "h", 9: "i"}  # TIFF's, as struct names them
_ENTRY_BYTES = 12
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')


def stated_orientation(image: Image.Image) -> int:
    """From EXIF, else from XMP. Viewers show a picture with broken metadata as it is stored."""
    try:
        # The base method, since PNG's own decodes the picture.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return orientation if isinstance(orientation, int) and orientation in TO_UPRIGHT else 1


def parse_orientation(exif: bytes, xmp: bytes) -> int:
    """The same from the metadata's own bytes, at a fraction of the cost."""
    try:
        orientation = _exif_orientation(exif.removeprefix(b"Exif\0\0")) if exif else None  # some repeat it
    except KeyError, struct.error:
        orientation = None
    if orientation is None and (stated := _XMP_ORIENTATION.search(xmp)):
        orientation = int(stated[1])
    return orientation if orientation in TO_UPRIGHT else 1


def _exif_orientation(tiff: bytes) -> int | None:
    """The tag's value in the first directory, if it is there."""
    order = _BYTE_ORDERS[tiff[:2]]
    (directory,) = struct.unpack_from(order + "I", tiff, 4)
    (entries,) = struct.unpack_from(order + "H", tiff, directory)
    first = directory + 2
    for at in range(first, min(first + entries * _ENTRY_BYTES, len(tiff)), _ENTRY_BYTES):
        if tiff[at : at + 2] == _ORIENTATION_TAGS[order]:
            (kind,) = struct.unpack_from(order + "H", tiff, at + 2)
            return int(struct.unpack_from(order + _INTEGER_TYPES[kind], tiff, at + 8)[0])
    return None
