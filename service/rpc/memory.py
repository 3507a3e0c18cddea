"""This process's own memory."""

import ctypes
import mmap
from pathlib import Path

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim_heap() -> None:
    """glibc holds on to what is freed in the middle of its heap: unloaded models, and large images."""
    if _malloc_trim:
        _malloc_trim(0)


def private_bytes() -> int:
    """Resident, and neither shared nor mapped from a file. Zero where the system doesn't say."""
    try:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    except OSError:
        return 0
    return (resident - shared) * mmap.PAGESIZE
