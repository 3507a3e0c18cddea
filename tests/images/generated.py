"""Image files for a checkout without the real ones: a photo, saved in the ways that each format allows."""

from functools import cache, partial

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from tests.images.reference import ADOBE_RGB, LINEAR_RGB, UPRIGHT, exif
from tests.photos import INSTALLED

_INVERSE = {6: 8, 8: 6}  # every other orientation undoes itself


@cache
def _photo():
    with Image.open(next(path for path in INSTALLED if path.name == "china.jpg")) as image:
        return image.resize((192, 128), Image.Resampling.BOX)


def _image(mode):
    image = _photo().convert(mode)
    if mode in ("LA", "RGBA"):
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    return image


def _pillow(mode, **options):
    return lambda path: _image(mode).save(path, **options)


def _palette(colours, **options):
    return lambda path: _photo().quantize(colours).save(path, **options)


def _frames(path):
    _photo().save(path, save_all=True, append_images=[_photo().rotate(180)])


def _turned(orientation, path):
    stored = UPRIGHT[_INVERSE.get(orientation, orientation)](np.asarray(_photo()))
    Image.fromarray(stored).save(path, exif=exif(orientation), quality=95)


def _deep(mode):
    """16 bits a sample, whose low byte differs from the high one."""
    return np.asarray(_image(mode), np.uint16) * 256 + 128


def _png16(mode, path):
    path.write_bytes(imagecodecs.png_encode(_deep(mode)))


def _tiff16(mode, **options):
    photometric = "minisblack" if mode == "L" else "rgb"
    return lambda path: tifffile.imwrite(path, _deep(mode), photometric=photometric, **options)


# By the file's name: what writes it, and its notes in the form of the real files' MANIFEST.csv.
GENERATED = {
    **{f"orientation/{n}.jpg": (partial(_turned, n), f"orientation={n}") for n in UPRIGHT},
    **{f"png16/{mode}.png": (partial(_png16, mode), "") for mode in ("L", "LA", "RGB", "RGBA")},
    "icc/adobe.jpg": (_pillow("RGB", icc_profile=ADOBE_RGB), "icc=Adobe"),
    "icc/linear.png": (_pillow("RGB", icc_profile=LINEAR_RGB), "icc=linear"),
    "icc/adobe.webp": (_pillow("RGB", icc_profile=ADOBE_RGB), "icc=Adobe"),
    "jpeg/cmyk.jpg": (_pillow("CMYK"), "CMYK"),
} | {
    name: (write, "")
    for name, write in {
        **{f"jpeg/subsampling-{n}.jpg": _pillow("RGB", subsampling=n) for n in range(3)},
        "jpeg/grey.jpg": _pillow("L"),
        "jpeg/progressive.jpg": _pillow("RGB", progressive=True),
        "jpeg/restarts.jpg": _pillow("RGB", restart_marker_rows=1),
        "jpeg/rgb.jpg": _pillow("RGB", keep_rgb=True),
        **{f"png/{mode}.png": _pillow(mode) for mode in ("1", "L", "LA", "RGB", "RGBA")},
        **{f"png/palette-{bits}.png": _palette(2**bits, bits=bits) for bits in (1, 2, 4, 8)},
        "png/transparent.png": _palette(16, transparency=3),
        **{f"bmp/{mode}.bmp": _pillow(mode) for mode in ("1", "L", "P", "RGB")},
        "gif/palette.gif": _palette(256),
        **{f"frames/two.{suffix}": _frames for suffix in ("mpo", "gif", "webp", "tiff", "avifs")},
        "webp/lossy.webp": _pillow("RGB"),
        "webp/lossless.webp": _pillow("RGB", lossless=True),
        "webp/alpha.webp": _pillow("RGBA"),
        "avif/RGB.avif": _pillow("RGB", speed=10),
        "avif/RGBA.avif": _pillow("RGBA", speed=10),
        **{f"heic/{mode}.heic": _pillow(mode) for mode in ("L", "RGB", "RGBA")},
        **{f"tiff/{mode}.tif": _pillow(mode) for mode in ("L", "P", "RGB", "RGBA")},
        **{f"tiff/{kind}.tif": _pillow("RGB", compression=kind) for kind in ("tiff_lzw", "packbits", "jpeg")},
        "tiff/16-grey.tif": _tiff16("L"),
        "tiff/16-big-endian.tif": _tiff16("L", byteorder=">"),
        "tiff/16-deflate.tif": _tiff16("RGB", compression="deflate"),
        "tiff/16-tiles.tif": _tiff16("RGB", tile=(64, 64)),
    }.items()
}


def generate(folder):
    for name, (write, _) in GENERATED.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write(folder / name)
    notes = (f"{name},{notes}\n" for name, (_, notes) in GENERATED.items())
    (folder / "MANIFEST.csv").write_text("file,notes\n" + "".join(notes))
    return folder
