"""EXIF's eight orientations."""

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


def stated_orientation(image: Image.Image) -> int:
    """From EXIF, else from XMP. Viewers show a picture with broken metadata as it is stored."""
    try:
        # The base method, since PNG's own decodes the picture.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:
        return 1
    return orientation if isinstance(orientation, int) and orientation in TO_UPRIGHT else 1
