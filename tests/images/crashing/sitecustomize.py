"""With this folder on PYTHONPATH, Pillow kills its process when it decodes a PNG that is 66 pixels wide."""

import os
import signal

from PIL.PngImagePlugin import PngImageFile

_prepare = PngImageFile.load_prepare


def _load_prepare(image):
    if image.width == 66:
        os.kill(os.getpid(), signal.SIGKILL)
    _prepare(image)


PngImageFile.load_prepare = _load_prepare
