"""Helpers for editing ONNX graphs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

RESHAPING = {"Identity", "Dropout", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}


class Builder:
    """Makes nodes, and keeps them in order for a graph to take. An array input becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def __call__(
        self, operator: str, *inputs: ir.Value | np.ndarray[Any, Any] | None, **attributes: Any
    ) -> ir.Value:
        values = [self("Constant", value=ir.tensor(x)) if isinstance(x, np.ndarray) else x for x in inputs]
        self.nodes.append(ir.node(operator, values, attributes))
        return self.nodes[-1].outputs[0]

    def spatial_mean(self, maps: ir.Value) -> ir.Value:
        return self("Flatten", self("GlobalAveragePool", maps))


def name_output(value: ir.Value, name: str, shape: Sequence[int | str]) -> ir.Value:
    value.name, value.dtype, value.shape = name, ir.DataType.FLOAT, ir.Shape(shape)
    return value


def computed_from(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources, and every value that depends on one. The graph must be sorted."""
    values = set(sources)
    for node in graph:
        if not values.isdisjoint(node.inputs):
            values.update(node.outputs)
    return values


def spatial_axes(node: ir.Node) -> set[int] | None:
    """The axes of a four-axis tensor that a node reduces or pools over, if it is of that kind."""
    if node.op_type in ("GlobalAveragePool", "AveragePool", "GlobalMaxPool", "MaxPool"):
        return {2, 3}
    if node.op_type not in ("ReduceMean", "ReduceMax"):
        return None
    given = (
        ir.convenience.get_const_tensor(node.inputs[1]) if len(node.inputs) > 1 and node.inputs[1] else None
    )
    axes = node.attributes.get_ints("axes", ()) if given is None else given.numpy().tolist()
    return {axis % 4 for axis in axes}


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """With distinct names, constants as initializers, and nothing unused."""
    for tidy in (passes.NameFixPass, passes.RemoveUnusedNodesPass, passes.LiftConstantsToInitializersPass):
        tidy()(model)
    return ir.to_proto(model)
