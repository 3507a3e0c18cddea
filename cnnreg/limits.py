"""What one request may hold. Limits on a single image are in `cnnreg.images.limits`."""

from cnnreg.errors import UsageError

MAX_REQUEST_BYTES = 128 * 2**20
MAX_REQUEST_IMAGES = 1024


def check_image_count(count: int) -> None:
    if not 1 <= count <= MAX_REQUEST_IMAGES:
        raise UsageError(f"a request takes 1 to {MAX_REQUEST_IMAGES} images, not {count}")
