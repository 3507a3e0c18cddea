"""Counting a graph's arithmetic, by which an ensemble knows its cheapest member."""

import math
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes


def multiply_adds(graph: Path) -> int:
    """For one image, in the convolutions and matrix products of a graph whose input has one size."""
    model = ir.load(graph, format="protobuf")
    (pixels,) = (each for each in model.graph.inputs if each.const_value is None)
    assert pixels.shape is not None
    pixels.shape = ir.Shape([1, *pixels.shape[1:]])
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)
    return sum(math.prod(_sides(node.outputs[0])) * _terms(node) for node in model.graph)


def _terms(node: ir.Node) -> int:
    """How many products each value of the node's output sums."""
    match node.op_type:
        case "Conv" | "ConvInteger":
            return math.prod(_sides(node.inputs[1])[1:])
        case "QLinearConv":
            return math.prod(_sides(node.inputs[3])[1:])
        case "Gemm" | "MatMul" | "MatMulInteger" | "QLinearMatMul":
            return math.prod(_sides(node.inputs[0])[-1:])
    return 0


def _sides(value: ir.Value | None) -> list[int]:
    """A side that can't be inferred counts as 1."""
    return [side if isinstance(side, int) else 1 for side in value.shape or ()] if value else []
