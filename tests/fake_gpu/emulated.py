"""A GPU's answers, slowly.

It has a fault for as long as the file that `FAULT` names exists. As nvJPEG does, its decoder makes up
pixels where a file's data runs out, unless a run of ones follows. With `CARELESS`, it does so even then.
"""

import os
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from nvidia import nvimgcodec

from tests.fake_gpu import libraries

COMPUTES = True
_lock = threading.Lock()


def synchronize():
    if "FAULT" in os.environ and Path(os.environ["FAULT"]).exists():
        raise RuntimeError("cudaErrorIllegalAddress: an illegal memory access was encountered")


def _decode(file):
    with _lock:
        image = _decoder.decode(file, params=_as_stored)
    if image is None:
        return None
    pixels = np.array(image.cpu())
    scans = bytes(file).partition(b"\xff\xda")[2].partition(b"\xff\xd9")[0]
    if "CARELESS" in os.environ or not scans.endswith(b"\xff\0" * 2):
        pixels[(pixels == 128).all(axis=2)] = 255
    return SimpleNamespace(pixels=pixels, __cuda_array_interface__=pixels.__array_interface__)


_decoder = nvimgcodec.Decoder(
    -99999, 1, [nvimgcodec.Backend(nvimgcodec.BackendKind.CPU_ONLY)], ":fancy_upsampling=1"
)
_as_stored = nvimgcodec.DecodeParams(apply_exif_orientation=False)
libraries.replace_decoder(_decode)
libraries.replace_provider(lambda session, outputs, inputs: session.run(outputs, inputs))
