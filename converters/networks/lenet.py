"""LeCun et al. 1998, as built today: ReLU, max pooling and a softmax output."""

from torch import nn

from cnnreg.converters.networks.layers import relu
from cnnreg.converters.networks.network import Network


def build(name: str, classes: int) -> Network:
    """`lenet5` has the paper's 5×5 kernels, and `lenet` the 3×3 ones of PyTorch's tutorial."""
    kernel, last_side = {"lenet": (3, 6), "lenet5": (5, 5)}[name]
    return Network(
        {
            "conv1": nn.Conv2d(1, 6, kernel),
            "relu1": relu(),
            "pool1": nn.MaxPool2d(2),
            "conv2": nn.Conv2d(6, 16, kernel),
            "relu2": relu(),
            "pool2": nn.MaxPool2d(2),
            "flatten": nn.Flatten(),
            "fc1": nn.Linear(16 * last_side**2, 120),  # the paper's C5, whose kernel covers its input
            "relu3": relu(),
            "fc2": nn.Linear(120, 84),
            "relu4": relu(),
            "fc3": nn.Linear(84, classes),
        }
    )
