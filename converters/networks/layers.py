"""The layers that torch lacks, and shorthand for those it has. Every ReLU works in place."""

from collections import OrderedDict
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional


def named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def relu() -> nn.ReLU:
    return nn.ReLU(inplace=True)


def conv(
    inputs: int, outputs: int, kernel: int, stride: int = 1, pad: int | None = None, groups: int = 1
) -> list[nn.Module]:
    """A convolution and its ReLU, padded to keep the map's size unless told."""
    padding = kernel // 2 if pad is None else pad
    return [nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups), relu()]


def conv_bn(inputs: int, outputs: int, kernel: int, stride: int = 1, eps: float = 1e-5) -> nn.Sequential:
    return named(
        conv=nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        bn=nn.BatchNorm2d(outputs, eps),
        relu=relu(),
    )


def ceil_pool(kernel: int = 3) -> nn.MaxPool2d:
    """Max pooling at stride 2 that keeps a last, partial window, as Caffe and cuda-convnet do."""
    return nn.MaxPool2d(kernel, 2, ceil_mode=True)


def alexnet_lrn() -> nn.LocalResponseNorm:
    # The paper's alpha is 1e-4; torch and ONNX divide theirs by the size.
    return nn.LocalResponseNorm(5, alpha=5e-4, beta=0.75, k=2)


def fully_connected(inputs: int, first: int, second: int, classes: int) -> nn.Sequential:
    """AlexNet's head: two hidden layers with dropout, and the output layer."""
    return nn.Sequential(
        *(nn.Linear(inputs, first), relu(), nn.Dropout(0.5)),
        *(nn.Linear(first, second), relu(), nn.Dropout(0.5)),
        nn.Linear(second, classes),
    )


class Maxout(nn.Module):
    """The largest of each run of `pieces` adjacent channels."""

    def __init__(self, pieces: int) -> None:
        super().__init__()
        self.pieces = pieces

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.pieces)).amax(2)  # type: ignore[no-any-return,no-untyped-call]


class UnscaledDropout(nn.Dropout):
    """Dropout that leaves the values that it keeps as they were."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * (1 - self.p) if self.training else input


class Inception(nn.ModuleDict):
    """Branches side by side, their channels concatenated in order."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.values()], dim=1)


class Residual(nn.Module):
    """relu(branch(x) + shortcut(x)). Checkpoints call the shortcut `downsample`."""

    def __init__(self, branch: Mapping[str, nn.Module], shortcut: nn.Module) -> None:
        super().__init__()
        self._branch = tuple(branch)
        for name, layer in branch.items():
            self.add_module(name, layer)
        self.downsample = shortcut
        self.relu = relu()

    @property
    def branch(self) -> dict[str, nn.Module]:
        return {name: getattr(self, name) for name in self._branch}

    def forward(self, x: Tensor) -> Tensor:
        residual = x
        for layer in self.branch.values():
            residual = layer(residual)
        output: Tensor = self.relu(residual + self.downsample(x))
        return output


class PaddedShortcut(nn.Module):
    """ResNet's option A: every `stride`-th pixel, and `extra` channels of zeros."""

    def __init__(self, stride: int, extra: int) -> None:
        super().__init__()
        self.stride, self.extra = stride, extra

    def forward(self, x: Tensor) -> Tensor:
        return functional.pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, 0, self.extra))
