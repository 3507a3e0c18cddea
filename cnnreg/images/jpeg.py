"""What JPEG needs beyond Pillow: libjpeg paints missing data grey, and Pillow doesn't pass its warning on."""

import io
import re
import struct
from typing import Self

from PIL.JpegImagePlugin import JpegImageFile

from cnnreg.errors import InputError
from cnnreg.images.formats import truncated
from cnnreg.images.limits import MAX_PIXELS

_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_USUAL_SAMPLING = {(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (4, 2)}
_MIDDLE_GREY = {127, 128}  # CMYK is stored inverted
_MAX_SCANNED_PIXELS = 100 * MAX_PIXELS


class Jpeg(JpegImageFile):
    """A JPEG, or the first picture of an MPO file."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        if not self.tile:
            raise truncated("JPEG")
        self.data = data = file.getvalue()
        self.decodermaxblock = len(data)  # one call into libjpeg, on the caller's own bytes
        self.scan_start = start = file.tell()
        self.single_scan = "progressive" not in self.info and data.endswith(
            _START_OF_SCAN, 0, start - 6 - 2 * self.layers
        )
        # Lossless JPEG has its predictor in this byte. libjpeg can't decode that kind at reduced size.
        self.reducible = data[start - 3] == 0

    def check_scans(self) -> None:
        if not self.data.endswith(_END_OF_IMAGE) and self.data.find(_END_OF_IMAGE, self.scan_start) < 0:
            raise truncated("JPEG")
        # A scan of a few bytes costs a pass over the whole image. Encoders write about ten.
        most = _MAX_SCANNED_PIXELS // (self.width * self.height)
        if not self.single_scan and self.data.count(_START_OF_SCAN, self.scan_start) > most:
            raise InputError(f"the JPEG file has over {most} scans, too many for its size; save it again")

    def is_plain(self) -> bool:
        """Whether it is Huffman-coded grey or YCbCr, sampled in a usual way, with nothing after it."""
        frame = struct.pack(">HBHHB", 8 + 3 * self.layers, 8, self.height, self.width, self.layers)
        marker = self.data[self.data.rfind(frame, 0, self.scan_start) - 1]
        luma, *chroma = ((across, down) for _, across, down, _ in self.layer)
        stores_rgb = self.info.get("adobe_transform") == 0 or self.layer[0][0] == ord("R")
        return (
            marker in _HUFFMAN_FRAMES
            and self.data.endswith(_END_OF_IMAGE)
            and luma in _USUAL_SAMPLING
            and (not chroma or (chroma == [(1, 1), (1, 1)] and not stores_rgb))
        )

    def decode(self, reduction: int) -> Self:
        self._load_reduced(reduction)
        corner = self.getpixel((-1, -1))
        ends_in_grey = set(corner if isinstance(corner, tuple) else [corner]) <= _MIDDLE_GREY
        if ends_in_grey and self._first_scan_runs_out():
            raise InputError("the JPEG file is truncated or corrupt: part of the picture is missing")
        return self

    def _load_reduced(self, reduction: int) -> None:
        if reduction > 1:
            self.draft(None, (self.width // reduction, self.height // reduction))
        self.load()

    def _first_scan_runs_out(self) -> bool:
        """A whole scan ignores bytes after its end. One that ran out reads them as more picture."""
        end = _END_OF_SCAN.search(self.data, self.scan_start)
        scan = self.data[: end.start()] if end else self.data

        def preview(filler: bytes) -> bytes:
            copy = Jpeg(io.BytesIO(scan + filler + _END_OF_IMAGE))
            copy._load_reduced(min(8, *copy.size) if copy.reducible else 1)
            return copy.tobytes()

        return preview(b"") != preview(bytes(range(255)))
