"""A bound on how far a compressed file may grow, so that a small download can't fill the disk."""

from pathlib import Path

from cnnreg.errors import InputError

ALWAYS_ALLOWED = 2**30  # bytes
_GREATEST_RATIO = 100  # photos hardly compress, and bitmaps or tables of pixels about tenfold


class ExpansionLimit:
    """Counts the bytes that are taken out of one file."""

    def __init__(self, path: Path) -> None:
        self._path, self._taken = path, 0
        self._most = max(ALWAYS_ALLOWED, _GREATEST_RATIO * path.stat().st_size)

    def claim(self, size: int) -> None:
        """Call it before writing so many more."""
        self._taken += size
        if self._taken > self._most:
            raise InputError(
                f"{self._path} unpacks to over {_GREATEST_RATIO} times its size, as images hardly do; "
                "if you trust it, unpack it yourself and give the folder"
            )
