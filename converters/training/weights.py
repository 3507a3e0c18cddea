"""What recipes do to weights: where they start, and the bounds that they stay within."""

import math

import torch
from torch import nn

from cnnreg.converters.networks import Network
from cnnreg.converters.training.recipes import Recipe, of_layer


def weighted_layers(module: nn.Module) -> list[nn.Conv2d | nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


def initialise(network: Network, recipe: Recipe) -> None:
    output = network.get_submodule(network.output_name)
    for position, layer in enumerate(weighted_layers(network)):
        scale = of_layer(recipe.init_scale, position)
        match recipe.init:
            case "gaussian":
                nn.init.normal_(layer.weight, std=scale)
            case "uniform":
                nn.init.uniform_(layer.weight, -scale, scale)
            case "glorot":
                nn.init.xavier_uniform_(layer.weight)
            case "he" if layer is output:  # no ReLU follows, and large first logits waste the first steps
                nn.init.normal_(layer.weight, std=0.01)
            case "he":
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            case "he-out" if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=scale)
            case "he-out":
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
        if layer.bias is not None:
            nn.init.constant_(layer.bias, of_layer(recipe.init_bias, position))


def start_output(network: Network, classes: int) -> None:
    """A new output layer that favours no class."""
    network.replace_output(classes)
    nn.init.zeros_(network.get_parameter(f"{network.output_name}.weight"))
    # Any equal biases will do; positive ones keep NIN's last ReLU open.
    nn.init.ones_(network.get_parameter(f"{network.output_name}.bias"))


def blank_output(features: int, classes: int) -> nn.Linear:
    layer = nn.Linear(features, classes)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def grow_vgg(deeper: Network, shallow: Network) -> None:
    """Take the first four convolutions and the hidden linear layers of a trained VGG A.

    Each convolution goes to the first layer of its shape. The ones in between start as identities, so
    that the copied layers get the inputs that they were trained on.
    """
    *layers, _ = weighted_layers(deeper)
    trained = weighted_layers(shallow)
    waiting = trained[:4] + trained[-3:-1]
    deeper.preprocess = shallow.preprocess
    for layer in layers:
        if waiting and layer.weight.shape == waiting[0].weight.shape:
            layer.load_state_dict(waiting.pop(0).state_dict())
        elif waiting and isinstance(waiting[0], nn.Conv2d):
            nn.init.dirac_(layer.weight)


def set_dropout(network: nn.Module, probability: float) -> None:
    for layer in network.modules():
        if type(layer) is nn.Dropout:  # not maxout's dropout of pixels
            layer.p = probability


@torch.no_grad()
def constrain(network: nn.Module, recipe: Recipe) -> None:
    """Scale back the filters and units that have outgrown maxout's norm or ZFNet's RMS."""
    if recipe.max_norm is None and recipe.max_filter_rms is None:
        return
    for position, layer in enumerate(weighted_layers(network)):
        limit = of_layer(recipe.max_norm, position) if recipe.max_norm else math.inf
        if recipe.max_filter_rms and isinstance(layer, nn.Conv2d):
            limit = min(limit, recipe.max_filter_rms * math.sqrt(layer.weight[0].numel()))
        if limit < math.inf:
            layer.weight.renorm_(2, 0, limit)
