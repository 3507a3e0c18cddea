"""Where a picture goes."""

from itertools import count
from pathlib import Path

from cnnreg.errors import NotFoundError, UsageError, listing

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def check_output(output: Path, photo: Path | None) -> None:
    """Refuse before the work, not after it."""
    if output.suffix.lower() not in _SUFFIXES or output.is_dir():
        raise UsageError(f"--output names a picture file ({listing(_SUFFIXES)}), unlike {str(output)!r}")
    if not output.parent.is_dir():
        raise NotFoundError(f"there is no folder {str(output.parent)!r} to write the picture in")
    if photo and photo.exists() and output.exists() and output.samefile(photo):
        raise UsageError(f"{str(output)!r} is the photo itself; give --output another name")


def unused_name(subject: str, kind: str, suffix: str) -> Path:
    """cat-map.png, then cat-map-2.png: a name that the user didn't choose must replace nothing."""
    endings = (f"-{number}" if number > 1 else "" for number in count(1))
    names = (Path(f"{subject[:50]}-{kind}{ending}{suffix}") for ending in endings)
    return next(name for name in names if not name.exists())
