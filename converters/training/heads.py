"""Giving a new output layer to a version that has no torch weights, by editing its graph."""

from collections.abc import Callable, Mapping
from pathlib import Path

import onnx
import onnx_ir as ir
from msgspec.structs import replace
from onnx import helper, numpy_helper
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import nn

from cnnreg.converters.importing.convolutional import convolutional_form
from cnnreg.converters.scratch import scratch_folder
from cnnreg.converters.training.unfamiliarity import batch_output
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, Manifest

_HEAD = "trained_head"


def has_features(registry: Registry, version: Version) -> bool:
    return any(output.name == "features" for output in _load(registry, version).graph.outputs)


def register_head(
    registry: Registry,
    name: str,
    parent: Version,
    head: nn.Linear,
    manifest: Manifest,
    extra_files: Mapping[str, Path],
    extend: Callable[[onnx.ModelProto], None],
) -> Version:
    """Register the parent's graph with `head` on its features, and its convolutional form if it has one."""
    graphs = {CLASSIFIER: _with_head(_load(registry, parent), head)}
    manifest = replace(manifest, scales=(), details=manifest.details | _graph_traits(parent.manifest))
    if found := convolutional_form(graphs[CLASSIFIER], manifest):
        graphs[CONVOLUTIONAL], manifest = found
    with scratch_folder() as folder:
        for file, graph in graphs.items():
            extend(graph)
            onnx.save(graph, folder / file)
        return registry.register(name, manifest, {**{file: folder / file for file in graphs}, **extra_files})


def _load(registry: Registry, version: Version) -> ir.Model:
    return ir.load(registry.file(version, CLASSIFIER), format="protobuf")


def _with_head(backbone: ir.Model, head: nn.Linear) -> onnx.ModelProto:
    for output in list(backbone.graph.outputs):
        if output.name != "features":
            backbone.graph.outputs.remove(output)
            output.name = f"{output.name}.unused"  # it stays if its node also gives the features
    RemoveUnusedNodesPass()(backbone)
    model = ir.to_proto(backbone)
    weights = {f"{_HEAD}.{key}": value.numpy() for key, value in head.state_dict().items()}
    model.graph.initializer.extend(numpy_helper.from_array(value, key) for key, value in weights.items())
    model.graph.node.append(helper.make_node("Gemm", ["features", *weights], ["logits"], _HEAD, transB=1))
    model.graph.output.insert(0, batch_output(model, "logits", head.out_features))
    return model


def _graph_traits(parent: Manifest) -> dict[str, dict[str, bool]]:
    """What the engine and `quantize` need to know of the parent's graph, under the keys where they look."""
    imported = parent.details.get("import", {})
    integer, batched = (
        parent.origin.kind == "quantized" or imported.get("integer", False),
        imported.get("batched", True),
    )
    return {"import": {"integer": integer, "batched": batched}} if integer or not batched else {}
