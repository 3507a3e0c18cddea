"""The catalogue's networks with random weights, whole or narrowed."""

import tempfile
from pathlib import Path

import onnx
import torch
from msgspec.structs import replace
from torch import nn

from cnnreg.converters.convolutional import convolutional
from cnnreg.converters.graphs import convolutional_graph, fixed_graph
from cnnreg.converters.networks import build
from cnnreg.converters.weights import untrained_network
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL
from tests.converters.oracles import manifest_for


def narrowed(name):
    """A sequential ImageNet network with an eighth of its channels and classes, and the same geometry."""
    with torch.device("meta"):
        network = build(name)
    for key, layer in network.layers().items():
        if isinstance(layer, nn.Conv2d):
            inputs = 3 if layer.in_channels == 3 else layer.in_channels // 8
            window = layer.kernel_size, layer.stride, layer.padding
            layer = nn.Conv2d(inputs, layer.out_channels // 8, *window, groups=layer.groups)
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.Linear):
            layer = nn.Linear(layer.in_features // 8, layer.out_features // 8)
        elif isinstance(layer, nn.BatchNorm2d):
            layer = nn.BatchNorm2d(layer.num_features // 8)
        network.set_submodule(key, layer)
    return network.eval()


def register_graphs(registry, name, narrow=False):
    """Only the two graphs, unchecked, which takes a fraction of an export's time."""
    manifest = manifest_for(name, 125 if narrow else None)
    network = narrowed(name) if narrow else untrained_network(manifest).eval()
    network.drop_auxiliary()
    form = convolutional(network, crop := manifest.preprocessing.crop)
    manifest = replace(manifest, score_grid=form.score_grid, class_grid=form.class_grid)
    with tempfile.TemporaryDirectory() as folder:
        files = {file: Path(folder, file) for file in (CLASSIFIER, CONVOLUTIONAL)}
        onnx.save(fixed_graph(network, crop), files[CLASSIFIER])
        onnx.save(convolutional_graph(form), files[CONVOLUTIONAL])
        registry.register(name, manifest, files)
