"""Measures a process's memory, and gives back what it has freed."""

import ctypes
import mmap
from pathlib import Path

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim_heap() -> None:
    """glibc holds on to what is freed in the middle of its heap: unloaded models, and large images."""
    if _malloc_trim:
        _malloc_trim(0)


def private_bytes(pid: int | str = "self") -> int:
    """A process's resident memory, less what is shared or a file's. Zero where the system doesn't say."""
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    except OSError:
        return 0
    return (resident - shared) * mmap.PAGESIZE
