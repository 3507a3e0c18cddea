"""Getting nvJPEG to refuse a JPEG whose data runs out, where it would otherwise make up the rest."""

import numpy as np

from cnnreg.service.inference.batches import SCAN_START, ImageBatch, Mask, Pixels

END_MARKER = b"\xff\xd9"
# It replaces a file's end marker. A run of ones is no Huffman code, so a scan that reads on into it fails.
_GUARDED_END = np.frombuffer(b"\xff\x00" * 16 + END_MARKER, np.uint8)
_RESTARTS = bytes(range(0xD0, 0xD8))


def guarded(images: ImageBatch, room: Pixels) -> tuple[list[Pixels], Mask]:
    """Copy the files into `room` if they fit, each with a guard at its end, and say which the guard protects.

    It protects none whose scan another marker could end first, as when a second file follows a cut one.
    """
    size = sum(map(len, images.data)) + len(images.data) * len(_GUARDED_END)
    room, copies, protected = room if size <= len(room) else np.empty(size, np.uint8), [], []
    for file, start in zip(images.data, images.headers[:, SCAN_START].tolist(), strict=True):
        content = np.frombuffer(file, np.uint8)
        body = content[: -len(END_MARKER)]
        end = len(body) + len(_GUARDED_END)
        copies.append(np.concatenate([body, _GUARDED_END], out=room[:end]))
        # With the end marker's first byte, which shows a cut right after a 0xFF.
        protected.append(not _markers(content[start:-1]).translate(None, _RESTARTS))
        room = room[end:]
    return copies, np.array(protected)


def _markers(scan: Pixels) -> bytes:
    """Each marker's second byte. In a scan's own data, a zero follows every 0xFF."""
    found = (scan[:-1] == 0xFF) & (scan[1:] != 0)
    return scan[1:][found].tobytes() if found.any() else b""
