import numpy as np
import pytest
from PIL import Image

from cnnreg.registry import Registry


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.setenv("CNNREG_REGISTRY", str(tmp_path / "registry"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Registry()


@pytest.fixture
def stripes(tmp_path):
    """Makes class folders of noisy stripes, each class at its own angle."""

    def make(name="stripes", classes=("across", "down", "slanted"), count=20, seed=0):
        random = np.random.default_rng(seed)
        y, x = np.mgrid[:36, :44]
        for label, direction in zip(classes, (y, x, (x + y) / 1.4, (x - y) / 1.4), strict=False):
            (folder := tmp_path / name / label).mkdir(parents=True)
            for number in range(count):
                wave = np.sin(direction * random.uniform(0.5, 0.9) + random.uniform(0, 6))[..., None]
                pixels = random.uniform(90, 160, 3) + 60 * wave + random.normal(0, 20, (36, 44, 3))
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
        return tmp_path / name

    return make
