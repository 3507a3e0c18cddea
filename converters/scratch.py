"""Temporary folders that outlast a killed process only until the next one is made."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PREFIX = "cnnreg-scratch-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty temporary folder, locked while in use. First removes those that nobody has locked."""
    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError), _opened(folder) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
    while True:
        with ExitStack() as stack, tempfile.TemporaryDirectory(prefix=PREFIX) as name:
            with suppress(OSError):  # where nothing can be locked, nothing is removed either
                fcntl.flock(stack.enter_context(_opened(Path(name))), fcntl.LOCK_EX)
            if Path(name).exists():  # else another process removed it before it was locked
                yield Path(name)
                return


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
