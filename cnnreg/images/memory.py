"""How much memory this process may use, and whether an image fits in it."""

import functools
import mmap
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cnnreg.errors import InputError

IMAGE_SHARE = 0.5  # of the usable memory; the rest is for models and other images
_ADVICE = "scale it down, or allow more memory"
# Each limit, and the field of /proc/self/statm that counts against it.
_RLIMITS = {resource.RLIMIT_AS: 0, resource.RLIMIT_DATA: 5}


@functools.cache
def usable_memory(root: Path = Path("/")) -> int:
    """Bytes: the least of the machine's memory, the cgroups' limits and what the rlimits leave."""
    return min([os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE, *_cgroup_limits(root), *_left_by_rlimits()])


def _cgroup_limits(root: Path) -> Iterator[int]:
    """The memory limits of this process's cgroup and of those above it, in version 1 or 2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name, own = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # not mounted in this container, or "max"
                    yield int((root / "sys/fs/cgroup" / controllers / folder / name).read_text())


def _left_by_rlimits() -> Iterator[int]:
    for kind, field in _RLIMITS.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with suppress(OSError):
                limit -= int(Path("/proc/self/statm").read_text().split()[field]) * mmap.PAGESIZE
            yield limit


def check_memory(needed: int) -> None:
    """Refuse an image whose decoding takes more bytes than one image may have."""
    if needed > (limit := IMAGE_SHARE * usable_memory()):
        raise InputError(
            f"the image needs {needed >> 20:,} MiB of memory to decode, over the limit of "
            f"{int(limit) >> 20:,} MiB here; {_ADVICE}"
        )


def can_allocate(size: int) -> bool:
    """Whether the system would grant this many bytes now. No page is touched."""
    try:
        mmap.mmap(-1, max(1, size), mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True


def out_of_memory() -> InputError:
    return InputError(f"memory ran out while the image was being decoded; {_ADVICE}")
