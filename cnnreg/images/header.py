"""What a file says about its picture, before any pixel is decoded."""

import msgspec

_JPEG_PIXEL_BYTES = {0: 0, 1: 1, 3: 4, 4: 4}  # by the number of components


class Header(msgspec.Struct, frozen=True, eq=False, gc=False):
    """An encoded image that is within the limits, as `probe` describes it."""

    data: bytes
    format: str  # JPEG, PNG, WebP, AVIF, HEIC, TIFF, BMP or GIF
    width: int  # upright
    height: int
    orientation: int  # EXIF's 1 to 8: what remains to be done to the decoder's output
    # Only a JPEG has these six.
    plain_jpeg: bool = False  # whole, and 8-bit grey or YCbCr: any JPEG decoder reads it right
    profile: bytes | None = None  # ICC, as stored
    components: int = 0
    scan_start: int = 0  # the offset of the first scan's data
    single_scan: bool = False
    reducible: bool = False
    # Memory that no reduction saves: the coefficients of a JPEG in several scans, or all for other formats.
    fixed_bytes: int = 0

    @property
    def grey(self) -> bool:
        """Whether it is a JPEG of one component."""
        return self.components == 1

    @property
    def stored_size(self) -> tuple[int, int]:
        """The width and height of the decoder's output, before it is turned upright."""
        return (self.height, self.width) if self.orientation > 4 else (self.width, self.height)

    def reduction(self, largest_scale: int | None) -> int:
        """By how much the decoder shrinks each side, keeping the short one at twice `largest_scale`."""
        if largest_scale is None or not self.reducible:
            return 1
        room = min(self.width, self.height) // (2 * largest_scale)
        return 1 if room < 2 else 2 if room < 4 else 4 if room < 8 else 8

    def decoded_pixels(self, largest_scale: int | None = None) -> int:
        """How many pixels `read_image` holds. A progressive JPEG is held whole, even when reduced."""
        factor = self.reduction(largest_scale) if self.single_scan else 1
        return -(-self.width // factor) * -(-self.height // factor)

    def decoding_bytes(self, largest_scale: int | None = None) -> int:
        """About the most memory that `read_image` takes."""
        area = self.width * self.height // self.reduction(largest_scale) ** 2
        return self.fixed_bytes + area * _JPEG_PIXEL_BYTES[self.components]

    def __repr__(self) -> str:
        return f"<Header of a {self.width}×{self.height} {self.format}, {len(self.data)} bytes>"
