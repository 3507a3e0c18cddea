"""Running a framework's model on the trial's pictures, and exporting it to ONNX."""

import logging
import warnings
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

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
                _WithPlainMeans(module).eval(),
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
    _without_shape_arithmetic(program.model.graph)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return ir.to_proto(program.model)


class _WithPlainMeans(nn.Module):
    """Pools globally by a mean. torch exports its own pooling of a channels-last map with a costly gather."""

    class _Mode(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            axes = {functional.adaptive_avg_pool1d: (-1,), functional.adaptive_avg_pool2d: (-2, -1)}.get(func)
            if axes and args[1:] in [(1,), ((1, 1),)]:
                return args[0].mean(axes, keepdim=True)
            return func(*args, **kwargs or {})

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Any:
        with self._Mode():
            return self.model(images)


def _means_as_pooling(graph: ir.Graph) -> None:
    """Write each mean over a map as GlobalAveragePool, which runs in the convolutions' own memory layout."""
    for node in list(graph):
        maps = node.inputs[0] if node.op_type == "ReduceMean" else None
        if maps and maps.shape and len(maps.shape) == 4 and spatial_axes(node) == {2, 3}:
            build = Builder()
            kept = node.attributes.get_int("keepdims", 1)
            mean = build("GlobalAveragePool", maps) if kept else build.spatial_mean(maps)
            ir.convenience.replace_nodes_and_values(graph, node, [node], build.nodes, node.outputs, [mean])


def _without_shape_arithmetic(graph: ir.Graph) -> None:
    """Give Reshape and Expand constant shapes, in place of those computed from the number of images.

    With channels last, ONNX Runtime does that arithmetic on the GPU, and each result stalls its queue.
    """
    for node in list(graph):
        if node.op_type not in ("Reshape", "Expand") or not (result := node.outputs[0]).shape:
            continue
        source, target = node.inputs
        sizes = np.array([size if isinstance(size, int) else -1 for size in result.shape])
        if not source or not target or ir.convenience.get_const_tensor(target) or (sizes < 0).sum() > 1:
            continue
        build = Builder()
        if node.op_type == "Reshape":
            new = build("Reshape", source, sizes)
        elif source.shape == result.shape:
            new = build("Identity", source)
        elif _is_broadcast_anyway(result, result.shape):
            new = build("Expand", source, np.abs(sizes))
        elif result.dtype == ir.DataType.FLOAT and result.shape[0] == (graph.inputs[0].shape or [0])[0]:
            corners = build("Slice", graph.inputs[0], np.zeros(3, int), np.ones(3, int), np.arange(1, 4))
            zeros = build("Mul", corners, np.zeros((), np.float32))  # one for each image
            zeros = build("Reshape", zeros, np.minimum(sizes, 1))
            new = build("Add", build("Expand", source, np.abs(sizes)), zeros)
        else:
            continue
        ir.convenience.replace_nodes_and_values(graph, node, [node], build.nodes, node.outputs, [new])


def _is_broadcast_anyway(value: ir.Value, shape: ir.Shape) -> bool:
    """Whether it only meets tensors that have a row for each image, as an attention mask does."""
    return all(
        node.op_type in ("Add", "Where")
        and (
            any(
                each and each is not value and each.shape and each.shape[:1] == shape[:1]
                for each in node.inputs
            )
            or _is_broadcast_anyway(node.outputs[0], shape)
        )
        for node in value.consumers()
    )
