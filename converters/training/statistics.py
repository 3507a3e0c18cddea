"""Fitting a network's preprocessing to the training images."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cnnreg.converters.networks.preprocessing import MeanImage, Normalize, Whiten, normalize_contrast
from cnnreg.converters.training.examples import Examples, chunked
from cnnreg.converters.training.feeds import as_images
from cnnreg.converters.training.recipes import Recipe

_PIXELS_AT_ONCE = 2**20
_ENOUGH_PIXELS = 2**26  # all of CIFAR-10, or 1,300 photos
_ZCA_FLOOR = 0.1  # added to each eigenvalue, so that noise isn't amplified


def fit_preprocessing(examples: Examples, recipe: Recipe) -> Normalize:
    if recipe.input == "whitened":
        return _whitening(examples)
    count, total, squares = 0, torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    for images in _sample(examples):
        count, total, squares = count + len(images), total + images.sum(0), squares + images.square().sum(0)
    image = total / count
    mean = image.mean((1, 2))
    spread = ((squares / count).mean((1, 2)) - mean.square()).clamp(min=1 / 255**2).sqrt()
    std = [1 / 255] * len(mean) if recipe.levels else spread.tolist()
    return MeanImage(image, std) if recipe.input == "mean-image" else Normalize(mean.tolist(), std)


def _whitening(examples: Examples) -> Whiten:
    """ZCA after contrast normalisation: the rotation-free map that gives the images unit covariance."""
    count, total, products = 0, torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64)
    for rows in map(normalize_contrast, _sample(examples)):
        count, total, products = count + len(rows), total + rows.sum(0), products + rows.T @ rows
    centre = total.double() / count
    variances, axes = torch.linalg.eigh(products.double() / count - centre.outer(centre))
    # A few images span few directions, and whitening by them alone would blow up all the others.
    trust = count / (count + len(centre))
    matrix = axes * (trust * variances + max(1 - trust, _ZCA_FLOOR)).rsqrt() @ axes.T
    return Whiten(centre, matrix, len(examples.preprocessing.mean))


def _sample(examples: Examples) -> Iterator[Tensor]:
    """Batches of centre crops from all over the data, made grey for a grey network."""
    area, channels = examples.preprocessing.crop**2, len(examples.preprocessing.mean)
    positions = np.random.default_rng(0).permutation(len(examples))[: _ENOUGH_PIXELS // area]
    as_seen = Normalize((0,) * channels, (1,) * channels)
    return (
        as_seen(as_images(pixels)) for pixels in examples.centres(chunked(positions, _PIXELS_AT_ONCE // area))
    )
