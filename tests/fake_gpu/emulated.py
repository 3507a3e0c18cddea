"""A GPU's answers, slowly.

It has a fault for as long as the file that `FAULT` names exists. The decoders that `CARELESS` names leave
other pixels than grey where a file's data runs out.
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


def _decode(file, backend):
    with _lock:
        image = _decoder.decode(file, params=_as_stored)
    if image is None:
        return None
    pixels = np.array(image.cpu())
    if backend in os.environ.get("CARELESS", ""):
        pixels[(pixels == 128).all(axis=2)] = 255
    return SimpleNamespace(pixels=pixels, __cuda_array_interface__=pixels.__array_interface__)


_decoder = nvimgcodec.Decoder(
    -99999, 1, [nvimgcodec.Backend(nvimgcodec.BackendKind.CPU_ONLY)], ":fancy_upsampling=1"
)
_as_stored = nvimgcodec.DecodeParams(apply_exif_orientation=False)
libraries.replace_decoder(_decode)
libraries.replace_provider(lambda session, outputs, inputs: session.run(outputs, inputs))
