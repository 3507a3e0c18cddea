"""From a torch network to a registered version, and back."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from cnnreg.converters.catalogue import CATALOGUE, lookup
from cnnreg.converters.checkpoints import read_weights
from cnnreg.converters.checks import Check, Outputs
from cnnreg.converters.convolutional import convolutional, with_offset_pooling
from cnnreg.converters.graphs import convolutional_graph, fixed_graph
from cnnreg.converters.networks import Network
from cnnreg.converters.networks.preprocessing import Whiten
from cnnreg.converters.scratch import scratch_folder
from cnnreg.converters.weights import network_from, save_weights
from cnnreg.errors import ConflictError
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, OFFSET, WEIGHTS, Manifest

Extend = Callable[[onnx.ModelProto], None]


@torch.no_grad()
def register_network(
    registry: Registry,
    name: str,
    network: Network,
    manifest: Manifest,
    extra_files: Mapping[str, Path] | None = None,
    extend: Extend | None = None,
) -> Version:
    """Write a network's graphs, check them against torch, and register them with its weights.

    The manifest's mean, std and grids are set from the network, which is left as it was.
    `extend` may add outputs to each graph before it is written.
    """
    network = _for_export(network)
    step, crop = network.preprocess, manifest.preprocessing.crop
    manifest = replace(manifest, preprocessing=replace(manifest.preprocessing, mean=step.mean, std=step.std))

    with scratch_folder() as folder:
        _write_fixed(folder / CLASSIFIER, network, manifest.preprocessing.crop_size, extend)
        if isinstance(step, Whiten) or manifest.preprocessing.crop_size != (crop, crop):
            manifest = replace(manifest, scales=())
        else:
            form = convolutional(network, crop)
            manifest = replace(manifest, score_grid=form.score_grid, class_grid=form.class_grid)
            _write_convolutional(folder / CONVOLUTIONAL, network, crop, extend)
            if lookup(manifest.network).family == "overfeat":
                _write_offset(folder / OFFSET, network, crop, extend)
        save_weights(network, manifest.network, folder / WEIGHTS)
        files = {path.name: path for path in sorted(folder.iterdir())}
        return registry.register(name, manifest, {**files, **(extra_files or {})})


def load_network(registry: Registry, version: Version) -> Network:
    """The torch network of an exported or trained version, in eval mode and without auxiliary heads."""
    manifest = version.manifest
    if WEIGHTS not in manifest.files or manifest.network not in CATALOGUE:
        way_out = f"use {manifest.origin.parent}" if manifest.origin.parent else "use an exported version"
        raise ConflictError(f"{version} is {manifest.origin.kind} and has no torch weights: {way_out}")
    return network_from(read_weights(registry.file(version, WEIGHTS)), manifest, str(version))


def _for_export(network: Network) -> Network:
    """A copy in eval mode on the CPU. It shares the parameters that are already as they should be."""
    plain = {id(each): nn.Parameter(each.cpu().float().contiguous()) for each in network.parameters()}
    network = copy.deepcopy(network, memo=plain).cpu().float().eval()
    network.drop_auxiliary()
    return network


def _write_fixed(path: Path, network: Network, crop: tuple[int, int], extend: Extend | None) -> None:
    _save(fixed_graph(network, crop), path, extend)
    Check(path, network).against(_fixed_outputs, 2, *crop)


def _write_convolutional(path: Path, network: Network, crop: int, extend: Extend | None) -> None:
    _save(convolutional_graph(convolutional(network, crop)), path, extend)
    check = Check(path, network)
    check.against(_fixed_outputs, 1, crop, crop)
    check.against(lambda network, images: convolutional(network, crop)(images), 1, *_larger(crop))


def _write_offset(path: Path, network: Network, crop: int, extend: Extend | None) -> None:
    def outputs(network: Network, images: Tensor) -> Outputs:
        return with_offset_pooling(convolutional(network, crop))(images)

    _save(convolutional_graph(with_offset_pooling(convolutional(network, crop)), logits=False), path, extend)
    Check(path, network).against(outputs, 1, *_larger(crop))


def _save(graph: onnx.ModelProto, path: Path, extend: Extend | None) -> None:
    if extend:
        extend(graph)
    onnx.save(graph, path)


def _fixed_outputs(network: Network, images: Tensor) -> Outputs:
    trunk, top = network.split()
    features = trunk(images)
    return {"logits": top(features), "features": features.mean((2, 3)) if features.ndim == 4 else features}


def _larger(crop: int) -> tuple[int, int]:
    """A height and width that no stride divides, with room for more than one cell."""
    return crop + 5, crop + crop // 6 + 6
