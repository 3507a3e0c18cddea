"""Rewrites a graph's 3x3 convolutions to need a quarter of the multiplications.

ONNX Runtime's CPU convolution already runs at the processor's peak, so only less arithmetic is quicker.
This is Winograd's F(4x4, 3x3) (Lavin and Gray 2016): each 4x4 tile of the output comes from a 6x6 patch
of the input in 36 products for each pair of channels, where the direct sum takes 144.

As a program, it prints the path of a graph's rewritten form, if any, and removes it on reading a line.
"""

import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes import common as passes

Floats = NDArray[np.float32]

TILE, KERNEL, PATCH = 4, 3, 6
# Below these, moving patches, or weights four times the size, costs what the arithmetic saves.
MIN_CHANNELS, MIN_AREA = 128, 7 * 7
_OLDEST_OPSET = 13

# Polynomials are evaluated here and at infinity. These round less than 0, ±1, ±2 (Barabasz et al. 2020).
_POINTS = (0, 1, -1, 0.5, -2)
# Every output takes the product at (1, 1) once, so the bias goes there.
_BIAS_PLACE = _POINTS.index(1) * (PATCH + 1)


def _evaluation(terms: int) -> NDArray[np.float64]:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_FROM_PATCH = np.linalg.inv(_evaluation(PATCH)).T.astype(np.float32)  # along one axis
_FROM_KERNEL = np.kron(_evaluation(KERNEL), _evaluation(KERNEL)).astype(np.float32)
_TO_TILE = np.kron(_evaluation(TILE), _evaluation(TILE)).T.astype(np.float32)


def rewrite(graph: Path, target: Path) -> bool:
    """Write an equal graph, up to rounding, if any layer would gain."""
    model = ir.load(graph, format="protobuf")
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    convolutions = [node for node in model.graph if _gains(node)]
    if not convolutions or model.opset_imports[""] < _OLDEST_OPSET:
        return False
    for node in model.graph:
        for value in node.outputs:
            value.shape = None  # or ONNX Runtime would put a stale one in place of `Shape`
    for number, convolution in enumerate(convolutions):
        _replace(model.graph, convolution, _Writer(f"winograd{number}"))
    passes.RemoveUnusedNodesPass()(model)
    # The weights go in a file of their own, which saves two copies in memory. Shapes can't.
    ir.save(model, target, external_data=f"{target.name}.data", size_threshold_bytes=2**12)
    return True


def _gains(node: ir.Node) -> bool:
    if node.op_identifier() != ("", "Conv", "") or not (weights := _weights(node)):
        return False
    kernels, attributes = weights[0], node.attributes
    return (
        kernels.dtype == np.float32
        and kernels.shape[2:] == (KERNEL, KERNEL)
        and attributes.get_int("group", 1) == 1
        and set(attributes.get_ints("pads", [0])) == {1}
        and {*attributes.get_ints("strides", [1]), *attributes.get_ints("dilations", [1])} == {1}
        and min(kernels.shape[:2]) >= MIN_CHANNELS
        and _likely_area(node) >= MIN_AREA
    )


def _likely_area(convolution: ir.Node) -> float:
    """Only a guide: for some imported graphs, the inferred sizes aren't the real ones."""
    sides = (convolution.outputs[0].shape or (None,) * 4)[2:]
    return math.prod(side if isinstance(side, int) and side > 0 else math.inf for side in sides)


def _weights(convolution: ir.Node) -> list[Floats]:
    """The kernels and any bias; or nothing, if the graph computes one of them."""
    given = [value.const_value for value in convolution.inputs[1:] if value is not None]
    return [] if None in given else [tensor.numpy() for tensor in given if tensor is not None]


class _Writer:
    """Collects new nodes. An input that isn't a value becomes a constant."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self.tape = prefix, ir.tape.Tape()

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[ir.Value]:
        values = [each if isinstance(each, ir.Value) else self._constant(each) for each in inputs]
        name = f"{self._prefix}.{len(self.tape.nodes)}"
        outputs = [ir.Value(name=f"{name}.{at}") for at in range(count)]
        return list(self.tape.op_multi_out(operator, values, attributes, name=name, outputs=outputs))

    def _constant(self, content: Any) -> ir.Value:
        name = f"{self._prefix}.constant{len(self.tape.initializers)}"
        return self.tape.initializer(ir.tensor(np.asarray(content), name=name))


def _replace(graph: ir.Graph, convolution: ir.Node, op: _Writer) -> None:
    old, (result,) = [convolution], convolution.outputs
    y = _convolve(op, op("Transpose", convolution.inputs[0], perm=[0, 2, 3, 1]), *_weights(convolution))
    # With the ReLU ahead of it, ONNX Runtime merges the last transposition into the next layer.
    readers = [(reader.op_type, reader.graph) for reader in result.consumers()]
    if readers == [("Relu", graph)] and not result.is_graph_output():
        old, y = [convolution, *result.consumers()], op("Relu", y)
    y = op("Transpose", y, perm=[0, 3, 1, 2])
    for constant in op.tape.initializers:
        graph.register_initializer(constant)
    ir.convenience.replace_nodes_and_values(graph, convolution, old, op.tape.nodes, old[-1].outputs, [y])


def _convolve(op: _Writer, x: ir.Value, kernels: Floats, bias: Floats | None = None) -> ir.Value:
    """Both `x` and the result are [batch, height, width, channels]."""
    filters, channels, places = *kernels.shape[:2], PATCH * PATCH
    size = op("Gather", op("Shape", x), [1, 2])
    tiles = op("Div", op("Add", size, TILE - 1), TILE)

    # One row and column of zeros ahead; behind, enough to fill the last tiles.
    behind = op("Sub", op("Add", op("Mul", tiles, TILE), 1), size)
    padded = op("Pad", x, op("Concat", [0, 1, 1, 0, 0], behind, [0], axis=0))
    patches = op("Gather", op("Reshape", padded, [0, -1, channels]), _patch_pixels(op, tiles), axis=1)
    patches = op("MatMul", _FROM_PATCH, op("Reshape", patches, [0, PATCH, -1]))
    patches = op("MatMul", _FROM_PATCH, op("Reshape", patches, [0, PATCH, PATCH, -1]))

    # A product for each place, not one batched product: only two-dimensional weights are packed ahead.
    weights = np.tensordot(_FROM_KERNEL, kernels.reshape(filters, channels, -1).T, axes=1)
    patches = op("Reshape", patches, [0, places, -1, channels])
    by_place = op.several(places, "Split", patches, [1] * places, axis=1)
    products = [op("MatMul", *pair) for pair in zip(by_place, weights, strict=True)]
    if bias is not None:
        products[_BIAS_PLACE] = op("Add", products[_BIAS_PLACE], bias)

    y = op("MatMul", _TO_TILE, op("Reshape", op("Concat", *products, axis=1), [0, places, -1]))
    return op("Gather", op("Reshape", y, [0, -1, filters]), _output_pixels(op, size, tiles), axis=1)


def _patch_pixels(op: _Writer, tiles: ir.Value) -> ir.Value:
    """For [row in patch, column in patch, row of tile, column of tile], which pixel of the padded map."""
    height, width = (op("Mul", op("Gather", tiles, axis), TILE) for axis in (0, 1))
    within = np.arange(PATCH)
    rows = op("Add", within.reshape(-1, 1, 1, 1), op("Unsqueeze", op("Range", 0, height, TILE), [1]))
    columns = op("Add", within.reshape(-1, 1, 1), op("Range", 0, width, TILE))
    return op("Add", op("Mul", rows, op("Add", width, PATCH - TILE)), columns)


def _output_pixels(op: _Writer, size: ir.Value, tiles: ir.Value) -> ir.Value:
    """For [row, column], where it lies in [row in tile, column in tile, row of tile, column of tile]."""

    def offsets(axis: int, step_in_tile: Any, step_of_tile: Any) -> ir.Value:
        pixels = op("Range", 0, op("Gather", size, axis), 1)
        within, tile = op("Mod", pixels, TILE), op("Div", pixels, TILE)
        return op("Add", op("Mul", within, step_in_tile), op("Mul", tile, step_of_tile))

    count = op("ReduceProd", tiles)
    rows = offsets(0, op("Mul", count, TILE), op("Gather", tiles, 1))
    return op("Add", op("Unsqueeze", rows, [1]), offsets(1, count, 1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="cnnreg-") as folder:
        if rewrite(Path(sys.argv[1]), rewritten := Path(folder, "graph.onnx")):
            print(rewritten, flush=True)
            sys.stdin.readline()  # which also ends if the parent dies
