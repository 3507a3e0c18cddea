"""Getting nvJPEG to refuse a JPEG whose data runs out, where it would otherwise make up the rest."""

from itertools import pairwise

import numpy as np

from cnnreg.images.jpeg import END_OF_IMAGE
from cnnreg.service.inference.batches import SCAN_START, ImageBatch, Mask, Pixels
from cnnreg.service.inference.views import Ints

# It replaces a file's end marker. A run of ones is no Huffman code, so a scan that reads on into it fails.
_GUARDED_END = b"\xff\x00" * 16 + END_OF_IMAGE
_RESTARTS = bytes(range(0xD0, 0xD8))


def guarded(images: ImageBatch, room: Pixels) -> tuple[list[Pixels], Mask]:
    """Copy the files, each with a guard at its end, and say which of them the guard protects.

    It works in `room` if that is twice their size, since page faults would cost several times the work.
    """
    bodies = [memoryview(file)[: -len(END_OF_IMAGE)] for file in images.data]
    bounds = np.cumsum([0, *(len(body) + len(_GUARDED_END) for body in bodies)])
    size = 2 * bounds[-1]
    joined, spare = (room[:size] if size <= len(room) else np.empty(size, np.uint8)).reshape(2, -1)
    copies = [joined[start:end] for start, end in pairwise(bounds.tolist())]
    for copy, body in zip(copies, bodies, strict=True):
        copy.data[: len(body)], copy.data[len(body) :] = body, _GUARDED_END
    scans = np.column_stack([bounds[:-1] + images.headers[:, SCAN_START], bounds[1:] - len(END_OF_IMAGE)])
    return copies, _uninterrupted(joined, scans, spare.view(bool))


def _uninterrupted(content: Pixels, scans: Ints, spare: Mask) -> Mask:
    """Of scans, each a start and an end, those with no marker that would stop the decoder before the guard.

    A second file may follow a cut one, for example. In a scan's own data, a zero follows every 0xFF.
    """
    # All files at once, or threads would fight for the interpreter.
    markers, codes = np.equal(content[:-1], 0xFF, out=spare[:-1]), content[1:]
    np.logical_and(markers, codes.view(bool), out=markers)
    plain: Mask = ~np.logical_or.reduceat(markers, scans.ravel())[::2]
    for place in np.flatnonzero(~plain):
        scan = slice(*scans[place])
        plain[place] = not codes[scan][markers[scan]].tobytes().translate(None, _RESTARTS)
    return plain
