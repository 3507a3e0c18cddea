"""What every kind gives."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from cnnreg.errors import UsageError
from cnnreg.explain.drawing import titled
from cnnreg.registry import Version

_TALLEST_WEBP = 16_383


@dataclass(frozen=True)
class Explanation:
    kind: str
    title: str
    caption: str  # how to read the picture, and what it found
    picture: Image.Image
    facts: dict[str, Any]  # what it found, as data

    def save(self, path: Path) -> None:
        """The picture under its title and caption."""
        whole = titled(self.picture, self.title, self.caption)
        if path.suffix.lower() == ".webp" and whole.height > _TALLEST_WEBP:
            raise UsageError(f"{whole.height:,} rows are too many for WebP; give --output a .png file")
        whole.save(path)


def model_name(version: Version) -> str:
    return str(version) if version.manifest.trained else f"{version} (untrained)"
