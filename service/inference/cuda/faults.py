"""What the CUDA libraries' exceptions mean for the engine."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cnnreg.errors import first_line
from cnnreg.service.inference.backend import DeviceFaultError, OutOfMemoryError

_NO_MEMORY = re.compile(
    r"out of memory|failed to allocate|alloc(ation)?[ _]failed|MemoryAllocation|Available memory of",
    re.I,
)


@contextmanager
def explained(synchronize: Callable[[], None]) -> Iterator[None]:
    """A real fault sticks: every later CUDA call fails too. Other errors concern only one batch."""
    try:
        yield
    except Exception as error:
        try:
            synchronize()  # also so that no queued kernel outlives the memory that it reads
        except Exception:
            raise DeviceFaultError(f"the GPU failed: {first_line(error)}") from error
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise OutOfMemoryError(
                "the GPU is out of memory; serve fewer models on it, or smaller scales"
            ) from error
        raise
