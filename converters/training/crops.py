"""From an encoded image to the square of pixels that a network sees."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnreg.converters.training.recipes import Recipe
from cnnreg.images import Picture, read_image
from cnnreg.registry.manifest import Preprocessing

Pixels = NDArray[np.uint8]


def centre_crop(data: bytes, preprocessing: Preprocessing) -> Pixels:
    """The view of the `center` protocol."""
    side, crop = preprocessing.resize, preprocessing.crop
    pixels = _with_short_side(read_image(data, side), side)
    top, left = (round((length - crop) / 2) for length in pixels.shape[:2])
    return pixels[top : top + crop, left : left + crop]


def random_crop(
    data: bytes, preprocessing: Preprocessing, recipe: Recipe, random: np.random.Generator
) -> Pixels:
    """Anywhere in the image, at a short side drawn from the recipe's range."""
    smallest, largest = recipe.sides or (preprocessing.resize, preprocessing.resize)
    side, crop = int(random.integers(smallest, largest + 1)), preprocessing.crop
    pixels = _with_short_side(read_image(data, side), side)
    top, left = (random.integers(length - crop + 1) for length in pixels.shape[:2])
    return pixels[top : top + crop, left : left + crop]


def area_crop(
    data: bytes, preprocessing: Preprocessing, recipe: Recipe, random: np.random.Generator
) -> Pixels:
    """GoogLeNet's: a box of random area, with an aspect ratio of 3/4 to 4/3, stretched to a square."""
    crop = preprocessing.crop
    picture = read_image(data, crop)
    image = Image.fromarray(_with_short_side(picture, min(picture.width, picture.height, 2 * crop)))
    area = image.width * image.height * random.uniform(recipe.min_area, 1)
    aspect = (4 / 3) ** random.uniform(-1, 1)
    width, height = math.sqrt(area * aspect), math.sqrt(area / aspect)
    shrink = min(1, image.width / width, image.height / height)
    width, height = max(1, int(width * shrink)), max(1, int(height * shrink))
    left, top = int(random.integers(image.width - width + 1)), int(random.integers(image.height - height + 1))
    box = (left, top, left + width, top + height)
    return np.asarray(image.resize((crop, crop), Image.Resampling.BILINEAR, box))


def _with_short_side(picture: Picture, side: int) -> Pixels:
    short = min(picture.width, picture.height)
    return picture.resized(side * picture.width // short, side * picture.height // short)
