"""What a network does to RGB images in [0, 1] before its first layer. It ends up inside the graphs."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from cnnreg.registry.manifest import Preprocessing

LUMA = (0.299, 0.587, 0.114)


class Normalize(nn.Module):
    """(x − mean) / std by channel. With one value each, the image is made grey first."""

    shift: Tensor
    scale: Tensor
    luma: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.mean, self.std = tuple(map(float, mean)), tuple(map(float, std))
        # Not persistent, as checkpoints lack them; real even in a network built without storage.
        for name, values in {"shift": self.mean, "scale": self.std, "luma": LUMA}.items():
            self.register_buffer(name, torch.tensor(values, device="cpu").view(-1, 1, 1), persistent=False)

    @property
    def grey(self) -> bool:
        return len(self.mean) == 1

    def forward(self, images: Tensor) -> Tensor:
        if self.grey and images.shape[1] == 3:
            images = (images * self.luma).sum(1, keepdim=True)
        return (images - self.shift) / self.scale


class MeanImage(Normalize):
    """(x − image) / std, where the mean image, [C, H, W], is stretched over inputs of other sizes."""

    image: Tensor

    def __init__(self, image: Tensor, std: Sequence[float]) -> None:
        super().__init__(image.double().mean((1, 2)).tolist(), std)
        self.register_buffer("image", image.float())

    @property
    def remainder(self) -> Tensor:
        """What is left to subtract after normalising by channel."""
        return ((self.image - self.shift) / self.scale)[None]

    def forward(self, images: Tensor) -> Tensor:
        remainder = functional.interpolate(self.remainder, images.shape[2:], mode="bilinear")
        return super().forward(images) - remainder


class Whiten(Normalize):
    """Global contrast normalisation, then `(x − centre) @ matrix` on the flattened (C, H, W) image.

    This ties a network to one input size.
    """

    centre: Tensor
    matrix: Tensor

    def __init__(self, centre: Tensor, matrix: Tensor, channels: int = 3) -> None:
        super().__init__((0,) * channels, (1,) * channels)
        self.register_buffer("centre", centre.float())
        self.register_buffer("matrix", matrix.float())

    def forward(self, images: Tensor) -> Tensor:
        images = super().forward(images)
        return ((normalize_contrast(images) - self.centre) @ self.matrix).view(images.shape)


CONTRAST_FLOOR = 10 / 255**2  # added to the variance, so that a flat image stays flat


def normalize_contrast(images: Tensor) -> Tensor:
    """Each image as a row with zero mean and unit variance."""
    rows = images.flatten(1)
    return functional.layer_norm(rows, rows.shape[1:], eps=CONTRAST_FLOOR)


def restore(stated: Preprocessing, weights: Mapping[str, Tensor]) -> Normalize:
    """The preprocessing of the network whose state is `weights`."""
    channels = len(stated.mean)
    size = channels * stated.crop**2
    match [weights.get(f"preprocess.{key}") for key in ("centre", "matrix", "image")]:
        case Tensor() as centre, Tensor() as matrix, _ if (*centre.shape, *matrix.shape) == (size,) * 3:
            return Whiten(centre, matrix, channels)
        case _, _, Tensor() as image if image.shape[:-2] == (channels,):
            return MeanImage(image, stated.std)
    return Normalize(stated.mean, stated.std)
