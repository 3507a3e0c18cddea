"""What one request may hold. Limits on a single image are in `cnnreg.images.limits`."""

MAX_REQUEST_BYTES = 128 * 2**20
MAX_REQUEST_IMAGES = 1024
