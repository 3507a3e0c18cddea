"""What the CUDA libraries' exceptions mean for the engine. They differ only in their text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from cnnreg.errors import CnnregError
from cnnreg.service.inference.backend import DeviceFaultError, OutOfMemoryError
from cnnreg.service.inference.sessions import first_line

_NO_MEMORY = re.compile(
    r"out of memory|failed to allocate|alloc_failed|allocation_failed|MemoryAllocation", re.I
)
_FAULT = re.compile(r"(cuda|cudnn|cublas)\w* (failure|error)|cudaError|CUDA_ERROR|illegal memory", re.I)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except CnnregError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            raise OutOfMemoryError(
                "the GPU is out of memory; serve fewer models on it, or smaller scales"
            ) from error
        if _FAULT.search(str(error)):
            raise DeviceFaultError(f"the GPU failed: {first_line(error)}") from error
        raise
