"""What TIFF needs beyond Pillow, which misreads a few layouts without complaint."""

import ctypes
import io
import operator
from contextlib import suppress

from PIL import _imaging
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from cnnreg.images.formats import corrupt, truncated
from cnnreg.images.orientation import stated_orientation

_UNCOMPRESSED, _PACKBITS = 1, 32773
_SEPARATE_PLANES = 2

# Or libtiff prints its own complaint, about a "tempfile.tif", beside our error.
with suppress(AttributeError):  # not every build of Pillow exposes it
    ctypes.CDLL(_imaging.__file__).TIFFSetErrorHandler(None)


class Tiff(TiffImageFile):
    def _setup(self) -> None:
        tags = self.tag_v2
        # Pillow turns the pixels by XMP too, but works out the size from this tag alone.
        tags[Tag.Orientation] = stated_orientation(self)
        planar = tags.get(Tag.PlanarConfiguration) == _SEPARATE_PLANES
        if planar and tags.get(Tag.Compression, _UNCOMPRESSED) == _UNCOMPRESSED:
            # Pillow's own reader takes every plane for plain 8-bit samples.
            tags[Tag.Compression] = _PACKBITS  # any other sends it to libtiff, which reads the real one
        super()._setup()
        if planar and self.mode in ("LAB", "LA", "PA"):  # either reader would give wrong colours
            raise corrupt("TIFF", f"its {self.mode} channels are stored apart; save it interleaved")
        if self.use_load_libtiff:
            self._check_length()
            if self.mode == "F":  # libtiff gives this machine's byte order, not the file's
                (tile,) = self.tile
                self.tile = [tile._replace(args=("F;32NF", *tile.args[1:]))]  # type: ignore[index]

    def _check_length(self) -> None:
        """libtiff's failures all reach us as one number."""
        tags = self.tag_v2
        starts = tags.get(Tag.StripOffsets) or tags.get(Tag.TileOffsets, ())
        lengths = tags.get(Tag.StripByteCounts) or tags.get(Tag.TileByteCounts, ())
        assert self.fp is not None
        if max(map(operator.add, starts, lengths, strict=False), default=0) > self.fp.seek(0, io.SEEK_END):
            raise truncated("TIFF")
