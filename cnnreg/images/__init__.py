"""Any photo in, upright sRGB pixels out. Everything here is thread-safe."""

from cnnreg.images.encoding import encode_losslessly
from cnnreg.images.header import Header
from cnnreg.images.limits import MAX_ASPECT_RATIO, MAX_BYTES, MAX_PIXELS
from cnnreg.images.names import EXTENSIONS, has_image_extension, is_junk
from cnnreg.images.picture import Picture, read_image
from cnnreg.images.probing import probe

__all__ = [
    "EXTENSIONS",
    "MAX_ASPECT_RATIO",
    "MAX_BYTES",
    "MAX_PIXELS",
    "Header",
    "Picture",
    "encode_losslessly",
    "has_image_extension",
    "is_junk",
    "probe",
    "read_image",
]
