"""The real CUDA provider over the empty CUDA, which has been built into the folder that `NULL_CUDA` names.

It shows nothing about answers or speed, and its memory leaves out cuDNN's workspaces.
"""

import ctypes
import os
from importlib import import_module
from pathlib import Path

from tests.fake_gpu import libraries
from tests.fake_gpu.null_build import LIBRARIES

COMPUTES = False


def synchronize():
    if error := _cuda.cudaStreamSynchronize(None):
        raise RuntimeError(f"CUDA error {error}")


def counter(name):
    """One of those in null.c. Its `value` can be set too."""
    return ctypes.c_long.in_dll(_cuda, f"null_{name}")


_cuda, *_ = (
    ctypes.CDLL(Path(os.environ["NULL_CUDA"], name), ctypes.RTLD_GLOBAL)
    for name in ["libnull.so", *LIBRARIES]
)
import_module("onnxruntime").preload_dlls = lambda: None
libraries.skip_decoding()
