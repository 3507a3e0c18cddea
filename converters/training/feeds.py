"""The training loop's inputs, on the device, for the positions that it asks for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cnnreg.converters.training.augmentation import augment
from cnnreg.converters.training.crops import area_crop, random_crop
from cnnreg.converters.training.examples import Examples, Positions
from cnnreg.converters.training.recipes import Recipe
from cnnreg.converters.training.world import upload
from cnnreg.service.inference.batches import Pixels


@dataclass(frozen=True)
class Feed:
    classes: Tensor  # on the CPU
    inputs: Callable[[Sequence[Positions], int], Iterator[Tensor]]  # from chunks and the epoch

    def __len__(self) -> int:
        return len(self.classes)


def centre_views(examples: Examples, device: torch.device) -> Feed:
    def inputs(chunks: Sequence[Positions], _epoch: int) -> Iterator[Tensor]:
        return (as_images(pixels, device) for pixels in examples.centres(chunks))

    return Feed(torch.as_tensor(examples.classes), inputs)


def random_views(examples: Examples, recipe: Recipe, seed: int, device: torch.device) -> Feed:
    def inputs(chunks: Sequence[Positions], epoch: int) -> Iterator[Tensor]:
        def cut(data: bytes, position: int) -> Pixels:
            crop = area_crop if recipe.crops == "area" else random_crop
            # A generator for each image, so that the order in which threads run changes nothing.
            return crop(data, examples.preprocessing, recipe, np.random.default_rng([seed, epoch, position]))

        batches = examples.centres(chunks) if recipe.crops == "centre" else examples.crops(chunks, cut)
        return (augment(as_images(pixels, device), recipe) for pixels in batches)

    return Feed(torch.as_tensor(examples.classes), inputs)


def as_images(pixels: Pixels, device: torch.device | str = "cpu") -> Tensor:
    """Float NCHW in [0, 1], still channels-last in memory, where convolutions are fastest."""
    return upload(torch.from_numpy(pixels), torch.device(device)).permute(0, 3, 1, 2) / 255
