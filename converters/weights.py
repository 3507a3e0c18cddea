"""A network's weights: saved, loaded from a checkpoint's tensors, or random."""

import math
import re
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import safetensors.torch
import torch
from msgspec.structs import replace
from torch import nn

from cnnreg.converters.catalogue import lookup
from cnnreg.converters.checkpoints import Weights
from cnnreg.converters.geometry import output_maps
from cnnreg.converters.labels import usual_labels
from cnnreg.converters.matching import TRAINING_ONLY, MisfitError, match
from cnnreg.converters.networks import Network, build
from cnnreg.converters.networks.layers import Residual
from cnnreg.converters.networks.preprocessing import restore
from cnnreg.errors import InputError, UsageError, listing
from cnnreg.registry.manifest import Manifest

# Preprocessing that `save_weights` stores beside the layers.
MEAN_AND_STD = "preprocess.mean_and_std"
_PREPROCESSING = (MEAN_AND_STD, "preprocess.centre", "preprocess.matrix", "preprocess.image")
_MEAN = re.compile(r"(^|\.)((pixel|image|img|input|norm)_)?_?mean$")


def save_weights(network: Network, name: str, path: Path) -> None:
    """Save under torchvision's keys, with any preprocessing that is not the usual one of network `name`."""
    weights = {key: value for key, value in network.state_dict().items() if not TRAINING_ONLY.search(key)}
    step, usual = network.preprocess, lookup(name).preprocessing
    if (step.mean, step.std) != (usual.mean, usual.std):
        weights[MEAN_AND_STD] = torch.tensor([step.mean, step.std])
    safetensors.torch.save_file({key: value.contiguous() for key, value in weights.items()}, path)


def network_from(
    weights: Weights,
    manifest: Manifest,
    source: str,
    key: str | None = None,
    remark: Callable[[str], None] = lambda _: None,
) -> Network:
    """The network that a manifest describes, holding `weights`, which came from `source`.

    `key` chooses among several sets of weights. `remark` hears what was chosen or left out.
    """
    with torch.device("meta"):  # initialising what is about to be replaced would take seconds
        network = build(manifest.network, len(manifest.labels), manifest.network_options)
    network.drop_auxiliary()
    wanted, weights, stated = network.state_dict(), dict(weights), manifest.preprocessing
    stored = {name: weights.pop(name).float() for name in _PREPROCESSING if name in weights}
    if MEAN_AND_STD in stored and stored[MEAN_AND_STD].shape == (2, len(stated.mean)):
        mean, std = stored.pop(MEAN_AND_STD).tolist()
        stated = replace(stated, mean=tuple(mean), std=tuple(std))
    network.preprocess = restore(stated, stored)
    named_classes = manifest.labels != usual_labels(lookup(manifest.network).data_set)
    try:
        if unusable := stored.keys() - network.state_dict().keys():
            raise MisfitError(f"its {listing(sorted(unusable))} is for images of another size")
        head = (*network.hidden_names, network.output_name)
        weights = match(weights, wanted, head, key=key, named_classes=named_classes, remark=remark) | stored
    except MisfitError as misfit:
        raise InputError(f"{source} doesn't fit {manifest.network}: {misfit}") from None
    weights |= {name: torch.tensor(0) for name in wanted if TRAINING_ONLY.search(name)}

    if broken := [name for name, value in weights.items() if not value.sum().isfinite()]:
        raise InputError(
            f"{source} has values that are not finite in {listing(broken, 3)}: training diverged"
        )
    network.load_state_dict(weights, assign=True)
    return network.eval()


def with_own_normalisation(
    weights: Weights, channels: int, bgr: bool, remark: Callable[[str], None]
) -> Weights:
    """Store a wrapper's `mean` and `std` buffers, of levels from 0 to 1, as `save_weights` does."""
    pairs = [
        (key, std)
        for key in weights
        if _MEAN.search(key) and (std := key.removesuffix("mean") + "std") in weights
        if weights[key].numel() == weights[std].numel() in (1, channels)
    ]
    if not pairs:
        return weights
    first, *others = (
        torch.stack([weights[key].flatten().float().expand(channels) for key in pair]) for pair in pairs
    )
    if not (first.max() <= 1 and first[1].min() > 0 and all(map(first.equal, others))):
        raise UsageError(
            f"the file's {listing(chain(*pairs), 4)} are not one normalisation of levels from 0 to 1: "
            "give --range, --mean and --std"
        )
    remark(f"Took the normalisation from {' and '.join(pairs[0])}.")
    used = set(chain(*pairs))
    return {key: tensor for key, tensor in weights.items() if key not in used} | {
        MEAN_AND_STD: first.flip(1) if bgr else first
    }


def adapt_to_input(network: Network, manifest: Manifest, bgr: bool) -> None:
    """Check that the network takes the manifest's crop. One that learnt on BGR is changed to take RGB."""
    crop, usual = manifest.preprocessing.crop_size, lookup(manifest.network).preprocessing.crop
    if crop != (usual, usual):
        if not any(isinstance(layer, nn.AdaptiveAvgPool2d) for layer in network.modules()):
            raise UsageError(f"the fully connected layers of {manifest.network} fit only --crop {usual}")
        if any(each.side < 1 for each in output_maps(network, min(crop)).values()):
            raise UsageError(f"--crop {min(crop)} is too small for {manifest.network}")
    if bgr:
        first = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
        first.weight = nn.Parameter(first.weight.detach().flip(1))


def untrained_network(manifest: Manifest) -> Network:
    """The same random weights every time, scaled so that the image still shows at any depth."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = build(manifest.network, len(manifest.labels), manifest.network_options)
        network.preprocess = restore(manifest.preprocessing, {})
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
    blocks = [layer for layer in network.modules() if isinstance(layer, Residual)]
    for block in blocks:
        *_, last = block.branch.values()
        nn.init.constant_(last.get_parameter("weight"), 1 / math.sqrt(len(blocks)))
        if isinstance(block.downsample, nn.Sequential):  # no ReLU follows a projection to halve its variance
            nn.init.constant_(block.downsample[-1].get_parameter("weight"), math.sqrt(0.5))
    return network.eval()
