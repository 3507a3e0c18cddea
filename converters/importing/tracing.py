"""Running a framework's model on the trial's pictures, and exporting it to ONNX."""

import logging
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import nn

from cnnreg.converters.importing.building import Builder, spatial_axes
from cnnreg.converters.preprocessing import spelt
from cnnreg.errors import InputError, first_line

INPUT, OUTPUT = "images", "scores"
# The first with Gelu as one operator. ONNX Runtime's CUDA provider lacks common operators after 21.
OPSET = 20


def run(module: nn.Module, images: NDArray[np.generic]) -> NDArray[np.float32]:
    try:
        with torch.no_grad():
            scores: NDArray[np.float32] = module(torch.from_numpy(images)).numpy()
    except (RuntimeError, ValueError, AssertionError) as error:
        raise InputError(
            f"the model can't take a crop of {spelt(images.shape[2:])}: {first_line(error)}"
        ) from None
    if scores.ndim != 2 or not np.isfinite(scores).all():
        raise InputError("the model doesn't give one row of finite numbers for each image")
    return scores


def export(module: nn.Module, images: NDArray[np.generic]) -> onnx.ModelProto:
    """A graph for any number of images of this size."""
    if sum(each.nbytes for each in module.parameters()) > onnx.checker.MAXIMUM_PROTOBUF:
        raise InputError("the model is over the limit of 2 GiB")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (torch.from_numpy(images),),
                input_names=[INPUT],
                output_names=[OUTPUT],
                opset_version=OPSET,
                dynamic_shapes=({0: torch.export.Dim.AUTO},),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise InputError(f"torch can't export the model to ONNX: {first_line(cause)}") from error
    assert program is not None
    _means_as_pooling(program.model.graph)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return ir.to_proto(program.model)


def _means_as_pooling(graph: ir.Graph) -> None:
    """Write each mean over a map as GlobalAveragePool, which runs in the convolutions' own memory layout."""
    for node in list(graph):
        maps = node.inputs[0] if node.op_type == "ReduceMean" else None
        if maps and maps.shape and len(maps.shape) == 4 and spatial_axes(node) == {2, 3}:
            build = Builder()
            kept = node.attributes.get_int("keepdims", 1)
            mean = build("GlobalAveragePool", maps) if kept else build.spatial_mean(maps)
            ir.convenience.replace_nodes_and_values(graph, node, [node], build.nodes, node.outputs, [mean])
