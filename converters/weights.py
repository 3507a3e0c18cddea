"""Weights files, read without running any code in them, and fitted to a network."""

import argparse
import math
import pickle
import re
import tarfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from cnnreg.converters.catalogue import lookup
from cnnreg.converters.legacy_checkpoints import is_legacy_checkpoint, read_legacy_checkpoint
from cnnreg.converters.networks import Network, build
from cnnreg.converters.networks.layers import Residual
from cnnreg.converters.networks.preprocessing import restore
from cnnreg.errors import InputError, listing
from cnnreg.registry.manifest import Manifest

Weights = dict[str, Tensor]

# Where training scripts keep the weights in a checkpoint, and what their wrappers add to the keys.
_CONTAINERS = ("state_dict", "model_state_dict", "model_state", "model", "net")
_WRAPPERS = re.compile(r"^(model\.|net\.|module\.|_orig_mod\.)+|(?<=\.)module\.")
_TIMM_VGG_HEAD = {
    "pre_logits.fc1": "classifier.0",
    "pre_logits.fc2": "classifier.3",
    "head.fc": "classifier.6",
}
_MEAN_AND_STD = "preprocess.mean_and_std"
_TRAINING_ONLY = re.compile(r"^aux\d\.|\.num_batches_tracked$")

# Plain data that checkpoints often hold beside the weights: a script's arguments, and NumPy's numbers.
_numpy_scalar: Any = np.float64().__reduce__()[0]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    *(_numpy_scalar, (_numpy_scalar, "numpy.core.multiarray.scalar")),
    *(np.dtype, np.dtypes.Float32DType, np.dtypes.Float64DType, np.dtypes.Int64DType),
]
_RESAVE = "where you trust it, load it and save `model.state_dict()` with a current torch"


def read_weights(path: Path) -> Weights:
    """The tensors in a safetensors or torch file, as float32 under torchvision's keys."""
    found = _read(path)
    while isinstance(found, Mapping) and (inner := [key for key in _CONTAINERS if _holds(found, key)]):
        found = found[inner[0]]
    items = found.items() if isinstance(found, Mapping) else ()
    weights = {_plain_key(str(key)): value for key, value in items if isinstance(value, Tensor)}
    if not weights:
        raise InputError(f"{path} holds no state_dict, neither at its top nor under {listing(_CONTAINERS)}")
    return {key: value.detach().float() for key, value in weights.items() if not _TRAINING_ONLY.search(key)}


def save_weights(network: Network, name: str, path: Path) -> None:
    """Under torchvision's keys, and with any preprocessing that is not the usual one of network `name`."""
    weights = {key: value for key, value in network.state_dict().items() if not _TRAINING_ONLY.search(key)}
    step, usual = network.preprocess, lookup(name).preprocessing
    if (step.mean, step.std) != (usual.mean, usual.std):
        weights[_MEAN_AND_STD] = torch.tensor([step.mean, step.std])
    safetensors.torch.save_file({key: value.contiguous() for key, value in weights.items()}, path)


def network_from(weights: Weights, manifest: Manifest, source: str) -> Network:
    """The network that a manifest describes, holding `weights`, which came from `source`."""
    with torch.device("meta"):  # initialising what is about to be replaced would take seconds
        network = build(manifest.network, len(manifest.labels), manifest.network_options)
    network.drop_auxiliary()
    weights, stated = dict(weights), manifest.preprocessing
    if _MEAN_AND_STD in weights and weights[_MEAN_AND_STD].shape == (2, len(stated.mean)):
        mean, std = weights.pop(_MEAN_AND_STD).tolist()
        stated = replace(stated, mean=tuple(mean), std=tuple(std))
    network.preprocess = restore(stated, weights)
    wanted = network.state_dict()
    counters = {key: torch.tensor(0) for key in wanted if _TRAINING_ONLY.search(key)}
    weights = {key: _as_matrix(value, wanted.get(key)) for key, value in weights.items()} | counters

    if misfit := _misfit(weights, wanted, network.output_name):
        raise InputError(f"{source} doesn't fit {manifest.network}: {misfit}")
    if broken := [key for key, value in weights.items() if not value.sum().isfinite()]:
        raise InputError(
            f"{source} has values that are not finite in {listing(broken, 3)}: training diverged"
        )
    network.load_state_dict(weights, assign=True)
    return network.eval()


def untrained_network(manifest: Manifest) -> Network:
    """The same random weights every time, scaled so that the image still shows at any depth."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = build(manifest.network, len(manifest.labels), manifest.network_options)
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


def _read(path: Path) -> object:
    with path.open("rb") as file:
        start = file.read(32)
        file.seek(0)
        try:
            if is_legacy_checkpoint(start):
                return read_legacy_checkpoint(file)
            if start[8:9] == b"{":  # the length of a JSON header, then the header
                return safetensors.torch.load_file(path)
            with torch.serialization.safe_globals(_HARMLESS), warnings.catch_warnings(action="ignore"):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise InputError(f"{path} {_why_unreadable(path, error)}") from error


def _why_unreadable(path: Path, error: Exception) -> str:
    if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL ([\w.]+)", str(error))):
        return f"holds pickled code ({code[1]}), which is never run: {_RESAVE}"
    if "TorchScript" in str(error):
        return f"is a TorchScript program, which is never run: {_RESAVE}"
    if _is_tar(path):
        return f"is a tar archive, which torch can't read safely: {_RESAVE}"
    return "is not a whole .safetensors or .pth file: if it was downloaded or copied, fetch it again"


def _is_tar(path: Path) -> bool:
    try:
        with tarfile.open(path, "r:") as archive:
            return archive.next() is not None  # a file of zeros passes for an empty archive
    except tarfile.TarError:
        return False


def _holds(checkpoint: Mapping[Any, Any], key: str) -> bool:
    return isinstance(checkpoint.get(key), Mapping)


def _plain_key(key: str) -> str:
    layer, dot, tensor = _WRAPPERS.sub("", key).rpartition(".")
    return _TIMM_VGG_HEAD.get(layer, layer) + dot + tensor


def _as_matrix(value: Tensor, wanted: Tensor | None) -> Tensor:
    """timm keeps VGG's hidden layers as convolutions."""
    return value.flatten(1) if wanted is not None and (value.ndim, wanted.ndim) == (4, 2) else value


def _misfit(weights: Weights, wanted: Weights, output_name: str) -> str | None:
    advice = "check the network's name and options"
    if missing := [key for key in wanted if key not in weights]:
        return f"it lacks {listing(missing, 3)}; {advice}"
    if extra := [repr(key) for key in weights if key not in wanted]:
        return f"it also has {listing(extra, 3)}; {advice}"
    for key in wanted:
        given, needed = list(weights[key].shape), list(wanted[key].shape)
        if given != needed and key == f"{output_name}.weight" and given[1:] == needed[1:]:
            return f"it has {given[0]} classes, not {needed[0]}; name them, one a line, in --labels FILE"
        if given != needed:
            return f"its {key} has shape {given}, not {needed}; {advice}"
    return None
