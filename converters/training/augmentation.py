"""Random changes to whole batches of float RGB images, NCHW in [0, 1], on the training device."""

import torch
from torch import Tensor

from cnnreg.converters.networks.preprocessing import LUMA
from cnnreg.converters.training.recipes import Recipe
from cnnreg.converters.training.world import upload

# ImageNet's principal components of colour, each times its weight in AlexNet's noise.
_COLOUR_AXES = torch.tensor([[0.2175], [0.0188], [0.0045]]) * torch.tensor(
    [[-0.5675, -0.5808, -0.5836], [0.7192, -0.0045, -0.6948], [0.4009, -0.8140, 0.4203]]
)


def augment(images: Tensor, recipe: Recipe) -> Tensor:
    if recipe.shift:
        images = shift(images, recipe.shift)
    if recipe.mirror:
        images = torch.where(_uniform(images, 0, 1) < 0.5, images.flip(3), images)
    if recipe.distortion:
        images = distort(images, recipe.distortion)
    if recipe.colour_noise:
        weights = torch.randn(len(images), 3, device=images.device) * recipe.colour_noise
        images = images + (weights @ upload(_COLOUR_AXES, images.device))[:, :, None, None]
    return images


def shift(images: Tensor, most: int) -> Tensor:
    """Move each image by up to `most` pixels each way. The batch's mean colour fills the gap."""
    count, _, height, width = images.shape
    padded = images.mean((0, 2, 3)).repeat(count, height + 2 * most, width + 2 * most, 1)
    padded[:, most:-most, most:-most] = images.permute(0, 2, 3, 1)
    windows = padded.unfold(1, height, 1).unfold(2, width, 1)
    tops, lefts = torch.randint(2 * most + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), tops, lefts]


def distort(images: Tensor, strength: float) -> Tensor:
    """Scale brightness, contrast and saturation, each by a factor within 1 ± `strength`."""
    brightness, contrast, saturation = (_uniform(images, 1 - strength, 1 + strength) for _ in range(3))
    grey = (images * upload(torch.tensor(LUMA), images.device).view(3, 1, 1)).sum(1, keepdim=True)
    images = grey.lerp(images, saturation)
    images = grey.mean((2, 3), keepdim=True).lerp(images, contrast)
    return (images * brightness).clamp(0, 1)


def _uniform(images: Tensor, low: float, high: float) -> Tensor:
    """One number for each image."""
    return images.new_empty(len(images), 1, 1, 1).uniform_(low, high)
