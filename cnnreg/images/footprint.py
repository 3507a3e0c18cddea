"""The most memory that decoding a file takes. The figures are measured peaks, in bytes for each pixel."""

from PIL import Image
from PIL.ExifTags import Base as Tag

# Two canvases and a copy take 12. The rest is a margin, as a long file is held twice.
WEBP_BYTES = 17
# Opaque and transparent, at 8 bits and without chroma subsampling. Deeper samples take half as much again.
_HEIC_BYTES = (10, 14)
_AVIF_BYTES = (14, 18)  # for deep samples, since Pillow doesn't tell the depth

# By mode: as Pillow stores it, and at the peak of `flatten` without and with transparency.
_MODE_BYTES = {
    "1": (1, 2, 7),
    "L": (1, 1, 7),
    "P": (1, 5, 9),
    "LA": (4, 6, 6),
    "I;16": (2, 7, 7),
    "I": (4, 12, 12),
    "F": (4, 16, 16),
    "RGB": (4, 4, 12),
    "RGBA": (4, 8, 8),
    "CMYK": (4, 4, 4),
}
_OTHER_MODE_BYTES = (4, 8, 12)


def peak_bytes(format: str, file: Image.Image, length: int) -> int:
    """For a file of `length` bytes that Pillow has opened. Decoders may hold a copy of it."""
    area, transparent = file.width * file.height, file.has_transparency_data
    stored, *flattening = _MODE_BYTES.get(file.mode[:4], _OTHER_MODE_BYTES)
    match format:
        case "WebP":
            decoding = area * WEBP_BYTES
        case "AVIF":
            decoding = area * _AVIF_BYTES[transparent]
        case "HEIC":
            decoding = area * _HEIC_BYTES[transparent] * (3 if file.info.get("bit_depth", 8) > 8 else 2) // 2
        case "TIFF":
            decoding = area * stored + _tiff_buffer(file, area * stored)
        case _:
            decoding = area * stored
    return max(decoding, area * flattening[transparent]) + length


def _tiff_buffer(file: Image.Image, picture_bytes: int) -> int:
    """The larger of a strip or tile, which may exceed the picture, and the copy that turns it upright."""
    tags = getattr(file, "tag_v2", {})
    width, height = int(tags[Tag.ImageWidth]), int(tags[Tag.ImageLength])
    rows = tags.get(Tag.TileLength) or min(tags.get(Tag.RowsPerStrip, height), height)
    bits = max(tags.get(Tag.BitsPerSample, (1,))) * tags.get(Tag.SamplesPerPixel, 1)
    piece = int(tags.get(Tag.TileWidth, width)) * int(rows) * int(bits) // 8
    turned = tags.get(Tag.Orientation, 1) != 1
    return max(piece * getattr(file, "use_load_libtiff", False), picture_bytes * turned)


def webp_size(data: bytes) -> tuple[int, int]:
    """The width and height in a WebP's first chunk. Pillow allocates for them as it opens the file."""
    match data[12:16]:
        case b"VP8X":
            return 1 + int.from_bytes(data[24:27], "little"), 1 + int.from_bytes(data[27:30], "little")
        case b"VP8L":
            sides = int.from_bytes(data[21:25], "little")
            return 1 + (sides & 0x3FFF), 1 + (sides >> 14 & 0x3FFF)
        case b"VP8 " if len(data) >= 30:
            sides = int.from_bytes(data[26:30], "little")
            return sides & 0x3FFF, sides >> 16 & 0x3FFF
    return 1, 1  # the decoder will say what is wrong
