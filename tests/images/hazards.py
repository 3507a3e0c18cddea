"""Images that take a process down."""

import os
import resource
import struct
from pathlib import Path

from tests.support import encode, picture

HERE = Path(__file__).parent
CRASHING_PATH = os.pathsep.join([str(HERE / "crashing"), str(HERE.parent.parent)])


def killer(seed=0):
    """It kills a process that has `CRASHING_PATH` as its PYTHONPATH."""
    return encode(picture(66, 40, seed))


def blank_webp(side):
    """A lossless, transparent square in a few dozen bytes: each of its five codes has one symbol."""
    sides = (side - 1) | (side - 1) << 14 | 1 << 28
    body = b"\x2f" + struct.pack("<II", sides, 0x11111 << 3) + bytes(1)
    return b"RIFF" + struct.pack("<I", 12 + len(body)) + b"WEBPVP8L" + struct.pack("<I", len(body)) + body


def capped(size):
    """For `preexec_fn`."""
    return lambda: resource.setrlimit(resource.RLIMIT_AS, (size, size))
