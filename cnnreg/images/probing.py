"""Reading a file's header."""

from PIL import Image

from cnnreg.images import footprint, formats, jpeg, limits, memory
from cnnreg.images.header import Header
from cnnreg.images.orientation import stated_orientation
from cnnreg.images.overrides import our_limits

_PNG_TAIL = 2**17


def probe(data: bytes) -> Header:
    """Identify an encoded image and check it against the limits. Raises InputError."""
    limits.check_length(len(data))
    if data[:3] == formats.JPEG_START:
        return jpeg.read_header(data)
    format = formats.identify(data)
    needed = 0
    if format == "WebP":
        width, height = footprint.webp_size(data)
        limits.check_size(width, height)
        memory.check_memory(needed := width * height * footprint.WEBP_BYTES)
    with our_limits():
        try:
            file = formats.open_file(format, data)
            limits.check_size(*file.size)
            needed = footprint.peak_bytes(format, file, len(data))
        except Exception as error:
            raise formats.explain(format, data, error, needed) from None
        memory.check_memory(needed)
        orientation = _orientation(format, file, data)
    width, height = file.size[::-1] if orientation > 4 else file.size
    return Header(data, format, width, height, orientation, fixed_bytes=needed)


def _orientation(format: str, file: Image.Image, data: bytes) -> int:
    if format in ("TIFF", "HEIC"):  # their decoders turn the picture themselves
        return 1
    if format == "AVIF":  # only the container's rotation counts, which Pillow reports as EXIF
        file.info.pop("xmp", None)
    if format == "PNG" and "exif" not in file.info and (at := data.rfind(b"eXIf", -_PNG_TAIL)) >= 0:
        file.info["exif"] = data[at + 4 :]  # ImageMagick writes it after the pixels
    return stated_orientation(file)
