"""Data to train on, and the check that a version serves what was trained."""

import numpy as np
import pytest
from PIL import Image

from cnnreg.service.evaluation import evaluate
from tests.support import encode, picture


def write_stripes(place, classes=("across", "down", "slanted"), count=20, seed=0):
    """Class folders of noisy stripes, each class at its own angle."""
    random = np.random.default_rng(seed)
    y, x = np.mgrid[:36, :44]
    for label, direction in zip(classes, (y, x, (x + y) / 1.4, (x - y) / 1.4), strict=False):
        (folder := place / label).mkdir(parents=True)
        for number in range(count):
            wave = np.sin(direction * random.uniform(0.5, 0.9) + random.uniform(0, 6))[..., None]
            pixels = random.uniform(90, 160, 3) + 60 * wave + random.normal(0, 20, (36, 44, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
    return place


def write_shades(place, shades, counts, seed, spread=10, first=0):
    """Pictures around each class's brightness, which the tiny model's features tell apart."""
    random = np.random.default_rng(seed)
    for (label, shade), count in zip(shades.items(), counts, strict=True):
        (place / label).mkdir(parents=True, exist_ok=True)
        for number in range(first, first + count):
            texture = np.asarray(picture(40, 40, int(random.integers(2**31)))) / 8 - 16
            pixels = (random.normal(shade, spread) + texture).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(place / label / f"{number}.jpg")
    return place


def black_and_noise():
    noise = np.random.default_rng(1).integers(256, size=(48, 48, 3), dtype=np.uint8)
    return [encode(Image.new("RGB", (80, 60))), encode(Image.fromarray(noise))]


def assert_served_as_trained(registry, version, data):
    record = version.manifest.details["training"]
    evaluation = evaluate(registry, str(version), data, device="cpu")
    (result,), (answers,) = evaluation.results, evaluation.answers
    kept = record["curves"][record["epoch"] - 1]
    assert (result.images, result.top1) == (record["images"]["held_out"], kept["val_accuracy"])
    assert result.balanced_accuracy == pytest.approx(kept["val_balanced_accuracy"])
    if result.top1 == 1 and len(result.classes) == 2:  # so the top probability gives the loss
        margins = record["temperature"] * np.log(answers.confidence / (1 - answers.confidence))
        assert np.logaddexp(0, -margins).mean() == pytest.approx(kept["val_loss"], abs=1e-3)
