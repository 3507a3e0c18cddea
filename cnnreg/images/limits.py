"""What one image may cost. The header alone settles each limit."""

from cnnreg.errors import InputError

MAX_BYTES = 64 * 2**20
MAX_PIXELS = 256_000_000
MAX_ASPECT_RATIO = 64
MAX_HEADER_JUNK = 200_000  # bytes

TOO_MANY_PIXELS = f"over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"


def check_length(length: int) -> None:
    if length == 0:
        raise InputError("the file is empty")
    if length > MAX_BYTES:
        raise InputError(f"the file is over the limit of {MAX_BYTES >> 20} MiB; scale it down or compress it")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"the image is {width}×{height}, {TOO_MANY_PIXELS}")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(
            f"the image is {width}×{height}, over the aspect ratio limit of {MAX_ASPECT_RATIO}:1; crop it"
        )
