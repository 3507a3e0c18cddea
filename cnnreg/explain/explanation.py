"""What every kind gives."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from cnnreg.explain.drawing import titled
from cnnreg.registry import Version


@dataclass(frozen=True)
class Explanation:
    kind: str
    title: str
    caption: str  # how to read the picture, and what it found
    picture: Image.Image
    facts: dict[str, Any]  # what it found, as data

    def save(self, path: Path) -> None:
        """The picture under its title and caption."""
        titled(self.picture, self.title, self.caption).save(path)


def model_name(version: Version) -> str:
    return str(version) if version.manifest.trained else f"{version} (untrained)"
