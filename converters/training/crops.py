"""From an encoded image to a random view of it, by the version's own preprocessing."""

import math

import numpy as np
from msgspec.structs import replace
from PIL import Image

from cnnreg.converters.training.recipes import Recipe
from cnnreg.images import Header, probe
from cnnreg.registry.manifest import Preprocessing
from cnnreg.service.inference import views
from cnnreg.service.inference.batches import Pixels
from cnnreg.service.inference.preprocessing import centre_input


def random_crop(
    data: bytes, preprocessing: Preprocessing, recipe: Recipe, random: np.random.Generator
) -> Pixels:
    """Anywhere in the image, at a scale drawn from the recipe's range."""
    smallest, largest = recipe.sides or (preprocessing.resize, preprocessing.resize)
    scale, (height, width) = int(random.integers(smallest, largest + 1)), preprocessing.crop_size
    pixels = _whole(probe(data), preprocessing, scale, (height, width))
    top, left = random.integers(len(pixels) - height + 1), random.integers(pixels.shape[1] - width + 1)
    return pixels[top : top + height, left : left + width]


def area_crop(
    data: bytes, preprocessing: Preprocessing, recipe: Recipe, random: np.random.Generator
) -> Pixels:
    """GoogLeNet's: a box of random area, within 3/4 to 4/3 of the crop's shape, stretched to the crop."""
    header, (rows, columns) = probe(data), preprocessing.crop_size
    scale = min(header.width, header.height, 2 * rows)
    frame = rows * scale // preprocessing.resize, columns * scale // preprocessing.resize
    image = Image.fromarray(_whole(header, preprocessing, scale, frame))
    area = image.width * image.height * random.uniform(recipe.min_area, 1)
    aspect = (4 / 3) ** random.uniform(-1, 1) * columns / rows
    width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
    shrink = min(1, image.width / width, image.height / height)
    width, height = max(1, int(width * shrink)), max(1, int(height * shrink))
    left, top = int(random.integers(image.width - width + 1)), int(random.integers(image.height - height + 1))
    resampling = Image.Resampling[preprocessing.interpolation.upper()]
    return np.asarray(image.resize((columns, rows), resampling, (left, top, left + width, top + height)))


def _whole(header: Header, preprocessing: Preprocessing, scale: int, least: tuple[int, int]) -> Pixels:
    """All of the image, fitted with `scale` in place of `resize`, and padded to the `least` size."""
    width = preprocessing.resize_width and max(1, preprocessing.resize_width * scale // preprocessing.resize)
    scaled = replace(preprocessing, resize=scale, resize_width=width)
    (canvas,) = np.maximum(views.fitted(np.array([(header.height, header.width)]), scaled), least).tolist()
    return centre_input(header, replace(scaled, crop=canvas[0], crop_width=canvas[1]))
