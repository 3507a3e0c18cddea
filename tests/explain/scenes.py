"""Networks that are built, not trained, to see red; and photos with a red square in a known place."""

import numpy as np
import torch
from PIL import Image

from cnnreg.converters.catalogue import lookup
from cnnreg.converters.convert import register_network
from cnnreg.converters.networks import Network
from cnnreg.converters.networks.preprocessing import Normalize
from cnnreg.registry.manifest import Manifest, Origin, Preprocessing

LABELS = ("nothing", "red")
# How a camera stores an upright picture under each EXIF orientation.
STORED = {3: Image.Transpose.ROTATE_180, 6: Image.Transpose.ROTATE_90, 8: Image.Transpose.ROTATE_270}


def red_detector(pooled):
    """Red scores by its area: anywhere alike if `pooled`, else most in the middle of the window."""
    redness = torch.nn.Conv2d(3, 1, 4, stride=2, padding=1)
    redness.weight.data = torch.tensor([1.0, -1, 0]).view(1, 3, 1, 1).repeat(1, 1, 4, 4) / 16
    redness.bias.data.fill_(-0.2)
    trunk = {"conv": redness, "relu": torch.nn.ReLU()}
    if pooled:
        trunk |= {"blur": torch.nn.AvgPool2d(3, 1, 1), "avgpool": torch.nn.AdaptiveAvgPool2d(1)}
        weights = torch.tensor([100.0])
    else:
        bell = 0.35 + 0.2 * torch.hann_window(16, periodic=False)
        weights = (bell[:, None] * bell).flatten() * 2
    output = torch.nn.Linear(len(weights), 2)
    output.weight.data = torch.stack([torch.zeros_like(weights), weights])
    output.bias.data = torch.tensor([0.0, -0.5])
    network = Network({**trunk, "flatten": torch.nn.Flatten(), "fc": output})
    network.preprocess = Normalize((0.5,) * 3, (1,) * 3)
    return network


def register(registry, name, network, *, catalogued="lenet5", labels=LABELS, **fields):
    settings = {
        "preprocessing": Preprocessing(resize=40, crop=32, mean=(0.5,) * 3, std=(1,) * 3),
        "network_options": lookup(catalogued).options(),
        "origin": Origin(kind="file"),
        **fields,
    }
    return register_network(registry, name, network, Manifest(network=catalogued, labels=labels, **settings))


def scene(path, size, centre, side=24, orientation=1):
    """`size` and `centre` are those of the upright photo."""
    width, height = size
    pixels = np.random.default_rng(0).integers(110, 140, (height, width, 3), dtype=np.uint8)
    left, top = (middle - side // 2 for middle in centre)
    pixels[top : top + side, left : left + side] = (255, 0, 0)
    image, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x0112] = orientation
    (image.transpose(STORED[orientation]) if orientation in STORED else image).save(path, exif=exif)
    return path
