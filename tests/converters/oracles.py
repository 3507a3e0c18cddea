"""Plain ways to run graphs and networks, sharing nothing with the conversion."""

import numpy as np
import onnxruntime
import torch
from torch import nn

from cnnreg.converters.catalogue import lookup
from cnnreg.registry.manifest import Manifest, Origin
from tests.support import picture


def manifest_for(name, classes=None, options=None):
    entry = lookup(name)
    return Manifest(
        network=name,
        network_options=entry.options(options),
        preprocessing=entry.preprocessing,
        labels=tuple(map(str, range(classes or entry.classes))),
        scales=entry.scales,
        origin=Origin(kind="trained"),
    )


def pixels(height, width, count=1):
    return np.stack([np.asarray(picture(width, height, seed)) for seed in range(count)])


def images(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255


def imagenet_normalized(pixels):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return (images(pixels) - mean) / std


def open_graph(registry, version, filename):
    """A function from pixels to the graph's outputs, by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    path = registry.file(version, filename)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda pixels: dict(zip(names, session.run(names, {"pixels": pixels}), strict=True))


def assert_close(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def body_and_head(network):
    layers = list(network.layers().values())
    cut = next(i for i, layer in enumerate(layers) if isinstance(layer, nn.Flatten | nn.AdaptiveAvgPool2d))
    return nn.Sequential(network.preprocess, *layers[:cut]), nn.Sequential(*layers[cut:])


def slide(head, maps, window):
    """The head, unconverted, applied to one window of the maps after another."""
    rows, columns = (range(side - window + 1) for side in maps.shape[2:])
    cells = [[head(maps[:, :, y : y + window, x : x + window]) for x in columns] for y in rows]
    return torch.stack([torch.stack(row, -1) for row in cells], -2)
