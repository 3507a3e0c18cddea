"""What a file says about its picture, before any pixel is decoded."""

from collections.abc import Callable
from dataclasses import dataclass, field

from PIL import Image, ImageFile

from cnnreg.images import formats, limits
from cnnreg.images.colour import to_srgb
from cnnreg.images.jpeg import Jpeg
from cnnreg.images.orientation import stated_orientation

_PNG_TAIL = 2**17


@dataclass(frozen=True, slots=True, eq=False)
class Header:
    data: bytes = field(repr=False)
    format: str  # JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF
    width: int  # upright
    height: int
    orientation: int  # EXIF's 1 to 8: what remains to be done to the decoder's output
    plain_jpeg: bool  # whole, 8-bit grey or YCbCr, and sRGB: any JPEG decoder reads it right
    _reducible: bool
    _single_scan: bool
    _unread: list[ImageFile.ImageFile] = field(repr=False)

    def reduction(self, largest_scale: int | None) -> int:
        """By how much the decoder shrinks each side, keeping the short one at twice `largest_scale`."""
        if largest_scale is None or not self._reducible:
            return 1
        room = min(self.width, self.height) // (2 * largest_scale)
        return next((factor for factor in (8, 4, 2) if factor <= room), 1)

    def decoded_pixels(self, largest_scale: int | None = None) -> int:
        """How many pixels `read_image` holds. A progressive JPEG is held whole, even when reduced."""
        factor = self.reduction(largest_scale) if self._single_scan else 1
        return -(-self.width // factor) * -(-self.height // factor)

    def take_file(self) -> ImageFile.ImageFile:
        """The parsed file, ready to decode. That uses it up, so later callers get a new parse."""
        try:
            return self._unread.pop()
        except IndexError:
            return probe(self.data).take_file()

    def __reduce__(self) -> tuple[Callable[[bytes], "Header"], tuple[bytes]]:
        return probe, (self.data,)


def probe(data: bytes) -> Header:
    """Identify an encoded image and check it against the limits. Raises InputError."""
    limits.check_length(len(data))
    format = formats.identify(data)
    try:
        file = formats.open_file(format, data)
        limits.check_size(*file.size)
        if isinstance(file, Jpeg):
            file.check_scans()
    except Exception as error:
        raise formats.explain(format, data, error) from None
    orientation = _orientation(format, file, data)
    width, height = file.size[::-1] if orientation > 4 else file.size
    plain = reducible = single_scan = False
    if isinstance(file, Jpeg):
        plain = file.is_plain() and to_srgb(file.info.get("icc_profile"), file.mode) is None
        reducible, single_scan = file.reducible, file.single_scan
    return Header(data, format, width, height, orientation, plain, reducible, single_scan, [file])


def _orientation(format: str, file: Image.Image, data: bytes) -> int:
    if format in ("TIFF", "HEIC"):  # their decoders turn the picture themselves
        return 1
    if format == "AVIF":  # only the container's rotation counts, which Pillow reports as EXIF
        file.info.pop("xmp", None)
    if format == "PNG" and "exif" not in file.info and (at := data.rfind(b"eXIf", -_PNG_TAIL)) >= 0:
        file.info["exif"] = data[at + 4 :]  # ImageMagick writes it after the pixels
    return stated_orientation(file)
