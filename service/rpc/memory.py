"""Measures a process's memory, and gives back what it has freed."""

import ctypes
import mmap
from pathlib import Path

_malloc_trim, _mallopt = (getattr(ctypes.CDLL(None), name, None) for name in ("malloc_trim", "mallopt"))
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def keep_freed_memory() -> None:
    """Have glibc reuse the memory of finished requests. Faulting new pages in doubles the cost of a call."""
    if _mallopt:
        _mallopt(_M_MMAP_THRESHOLD, 8 * 2**20)  # bytes; above a large photo's file
        _mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)  # bytes; a batch of usual ones


def trim_heap() -> None:
    """Return freed memory to the system. glibc would keep that of unloaded models and large images."""
    if _malloc_trim:
        _malloc_trim(0)


def private_bytes(pid: int | str = "self") -> int:
    """A process's resident memory, less what is shared or a file's. Zero where the system doesn't say."""
    try:
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
    except OSError:
        return 0
    return (resident - shared) * mmap.PAGESIZE
