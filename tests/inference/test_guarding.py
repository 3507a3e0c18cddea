"""The guard that ends each JPEG on its way to nvJPEG."""

import numpy as np
import pytest
from PIL import Image

from cnnreg.images import probe
from cnnreg.images.jpeg import END_OF_IMAGE
from cnnreg.service.inference.batches import ImageBatch
from cnnreg.service.inference.cuda.guarding import guarded
from tests.support import encode, picture

PHOTO = picture(200, 150)
PLAIN = encode(PHOTO, "JPEG")
CUT = PLAIN[: len(PLAIN) // 2]


def guard(files, room=2**20):
    return guarded(ImageBatch.of(list(map(probe, files))), np.empty(room, np.uint8))


@pytest.mark.parametrize("room", [2**20, 100])
def test_whole_files_are_protected_and_keep_their_pixels(tmp_path, room):
    thumbnail = {"comment": encode(picture(8, 8), "JPEG")}  # as in EXIF, its markers come before the scan
    kinds = [{}, {"subsampling": 0}, {"restart_marker_rows": 1}, thumbnail]
    files = [encode(PHOTO, "JPEG", **options) for options in kinds]
    copies, protected = guard(files, room)
    assert protected.all()
    for file, copy in zip(files, copies, strict=True):
        assert copy.tobytes().endswith(b"\xff\0\xff\0" + END_OF_IMAGE)
        (tmp_path / "file").write_bytes(file)
        (tmp_path / "copy").write_bytes(copy)
        with Image.open(tmp_path / "file") as wanted, Image.open(tmp_path / "copy") as found:
            assert found.tobytes() == wanted.tobytes()


def test_a_marker_that_would_end_the_scan_before_the_guard_is_noticed():
    files = [
        CUT + END_OF_IMAGE,
        CUT + PLAIN,
        CUT + END_OF_IMAGE + b"trailer" + END_OF_IMAGE,
        CUT + END_OF_IMAGE * 2,
    ]
    files += [PLAIN[: PLAIN.rindex(b"\xff\0") + 1] + END_OF_IMAGE, CUT + PLAIN[PLAIN.index(b"\xff\xc4") :]]
    assert guard(files)[1].tolist() == [True] + [False] * 5
