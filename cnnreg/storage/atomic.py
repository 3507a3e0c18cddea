"""Writing a local file whole or not at all."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")


def partial_name() -> str:
    """Make a unique name for a file that is still being written."""
    return f".{uuid.uuid4().hex}.partial"


@contextmanager
def partial_file(folder: Path) -> Iterator[Path]:
    """Give a path to fill and then `publish`, and remove the file if that doesn't happen."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / partial_name()
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Give a path to fill, which becomes `target` unless the block raises."""
    with partial_file(target.parent) as partial:
        yield partial
        publish(partial, target)


def publish(partial: Path, target: Path) -> None:
    """Rename durably: after a power cut, `target` is whole if anything written later is."""
    _sync(partial)
    partial.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
