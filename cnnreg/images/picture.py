"""Decoding. Colour conversion and orientation wait until after the resize, where they cost little."""

import msgspec
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnreg.images import cicp, formats, jpeg
from cnnreg.images.colour import Conversion, flatten, to_srgb
from cnnreg.images.header import Header
from cnnreg.images.memory import check_memory
from cnnreg.images.orientation import TO_UPRIGHT
from cnnreg.images.overrides import our_limits
from cnnreg.images.probing import probe
from cnnreg.images.resizing import Box, resize_and_crop

_PNG_BIT_DEPTH = 24  # its offset in the file


class Picture(msgspec.Struct, frozen=True, eq=False):
    """A decoded image. `width` and `height` are the upright original's, even after a reduced decode."""

    width: int
    height: int
    _stored: Image.Image
    _reduction: int
    _orientation: int
    _to_srgb: Conversion | None

    def resized(
        self, width: int, height: int, resampling: Image.Resampling = Image.Resampling.BILINEAR
    ) -> NDArray[np.uint8]:
        """Upright RGB, [height, width, 3], read-only. Pillow's filters are antialiased."""
        image = self._stored
        size = self._as_stored(width, height)
        if size != image.size or self._reduction > 1:
            image = image.resize(size, resampling, (0, 0, *self._extent))
        return self._as_seen(image)

    def cropped(
        self, width: int, height: int, resampling: Image.Resampling, box: Box, *, exact: bool
    ) -> NDArray[np.uint8]:
        """Give a part of `resized`, and where possible compute no more. See `resize_and_crop`."""
        if self._orientation == 1:
            size = width, height
            with our_limits():
                image = resize_and_crop(self._stored, self._extent, size, resampling, box, exact=exact)
            return self._as_seen(image)
        left, top, right, bottom = box
        return self.resized(width, height, resampling)[top:bottom, left:right]

    def pixels(self) -> NDArray[np.uint8]:
        return self.resized(self.width, self.height)

    @property
    def _extent(self) -> tuple[float, float]:
        """A reduced decode rounds its size up, so its last row and column lie partly outside the picture."""
        right, bottom = self._as_stored(self.width, self.height)
        return right / self._reduction, bottom / self._reduction

    def _as_seen(self, image: Image.Image) -> NDArray[np.uint8]:
        if self._to_srgb:
            image = self._to_srgb(image)
        elif image.mode != "RGB":
            image = image.convert("RGB")
        if self._orientation != 1:
            image = image.transpose(TO_UPRIGHT[self._orientation])
        return np.ndarray((image.height, image.width, 3), np.uint8, image.tobytes())

    def _as_stored(self, width: int, height: int) -> tuple[int, int]:
        return (height, width) if self._orientation > 4 else (width, height)


def read_image(data: bytes | Header, largest_scale: int | None = None, *, as_stored: bool = False) -> Picture:
    """Decode an image, or the first frame of several. Raises InputError.

    `largest_scale` is the largest short side to be asked for. A JPEG far larger decodes at reduced size.
    `as_stored` gives the pixels of Pillow's `convert("RGB")` instead of sRGB, always from a full decode.
    """
    header = data if isinstance(data, Header) else probe(data)
    largest_scale = None if as_stored else largest_scale
    reduction = header.reduction(largest_scale)
    check_memory(needed := header.decoding_bytes(largest_scale))
    try:
        if header.format == "JPEG":
            image = jpeg.decode(header, reduction)
            conversion = None if as_stored else to_srgb(header.profile, image.mode)
        else:
            with our_limits():
                image, conversion = _decode(header, as_stored=as_stored)
        if as_stored and image.mode == "CMYK":  # which gives other colours if it is resized first
            image = image.convert("RGB")
    except Exception as error:
        raise formats.explain(header.format, header.data, error, needed) from None
    return Picture(header.width, header.height, image, reduction, header.orientation, conversion)


def _decode(header: Header, *, as_stored: bool) -> tuple[Image.Image, Conversion | None]:
    """Decode by one of Pillow's readers. Gives the pixels and their conversion to sRGB."""
    file = formats.open_file(header.format, header.data)
    profile = file.info.get("icc_profile")
    if header.format == "PNG":
        formats.open_file("PNG", header.data).verify()  # decoding skips the pixels' checksums
        if file.mode == "RGB" and "transparency" in file.info:
            _scale_transparent_colour(file, bits=header.data[_PNG_BIT_DEPTH])
    file.load()
    if file.size != header.stored_size:
        raise formats.corrupt(header.format, "its header and its pixels disagree about the size")
    image = flatten(file, on_white=not as_stored)
    if as_stored:
        return image, None
    codes = None if profile else _stated_cicp(header, file)
    return image, cicp.to_srgb(codes) if codes else to_srgb(profile, image.mode)


def _stated_cicp(header: Header, file: Image.Image) -> cicp.Cicp | None:
    if header.format == "HEIC" and (nclx := file.info.get("nclx_profile")):
        return cicp.Cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    return cicp.stated_in_avif(header.data) if header.format == "AVIF" else None


def _scale_transparent_colour(png: Image.Image, bits: int) -> None:
    """Pillow brings RGB samples to 8 bits, but not the colour that stands for transparent."""
    png.info["transparency"] = tuple(sample >> (bits - 8) for sample in png.info["transparency"])
