"""3x3 convolutions in under half the multiplications, by Winograd's F(7, 3) down the columns.

ONNX Runtime's convolution already runs at the processor's peak, so only less arithmetic is quicker. A band
of 7 output rows comes from 9 mixtures of input rows, each convolved with one 1x3 mixture of the kernel's
rows, where the direct sum takes 21 such convolutions. Doing the same along the rows saves more arithmetic,
but loses as much again in moving data.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from cnnreg.service.inference.rewriting.writer import Writer, known_sides

Floats = NDArray[np.float32]

KERNEL, BAND = 3, 7  # 7 divides the height of every map in a network for 224 pixels
# Below these, mixing the rows and running forty nodes for one cost what the arithmetic saves.
MIN_CHANNELS, MIN_MULTIPLICATIONS = 64, 30_000_000
# Other widths would take ONNX Runtime out of its blocked layout.
_CHANNEL_BLOCK = 16

# Polynomials are evaluated at these points and at infinity.
_POINTS = (0, 1, -1, 0.5, -0.5, 2, -2, -0.25)
# Every output takes the product at 1 once, so the bias goes there.
_BIAS_PLACE = _POINTS.index(1)


def _evaluation(terms: int) -> NDArray[np.float64]:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_FROM_ROWS = np.linalg.inv(_evaluation(BAND + KERNEL - 1)).T.astype(np.float32)
_FROM_KERNEL = _evaluation(KERNEL).astype(np.float32)
_TO_BAND = _evaluation(BAND).T.astype(np.float32)


def gains(node: ir.Node) -> bool:
    if node.op_identifier() != ("", "Conv", "") or not (weights := _weights(node)):
        return False
    kernels, attributes = weights[0], node.attributes
    return (
        kernels.dtype == np.float32
        and kernels.shape[2:] == (KERNEL, KERNEL)
        and attributes.get_int("group", 1) == 1
        and set(attributes.get_ints("pads", [0])) == {1}
        and {*attributes.get_ints("strides", [1]), *attributes.get_ints("dilations", [1])} == {1}
        and all(count >= MIN_CHANNELS and count % _CHANNEL_BLOCK == 0 for count in kernels.shape[:2])
        and _large_enough(kernels, known_sides(node.outputs[0])[1:])
    )


def _large_enough(kernels: Floats, size: Sequence[int]) -> bool:
    return not size or (size[0] >= BAND and kernels.size * math.prod(size) >= MIN_MULTIPLICATIONS)


def _weights(convolution: ir.Node) -> list[Floats]:
    """The kernels and any bias; or nothing, if the graph computes one of them."""
    given = [value.const_value for value in convolution.inputs[1:] if value is not None]
    return [] if None in given else [tensor.numpy() for tensor in given if tensor is not None]


def replace(convolution: ir.Node) -> None:
    graph, x, (result,) = convolution.graph, convolution.inputs[0], convolution.outputs
    assert graph is not None
    assert x is not None
    op, old = Writer(graph, f"{result.name}.winograd"), [convolution]
    kernels, *bias = _weights(convolution)
    bands = _convolve(op, x, kernels, bias)
    if sides := known_sides(result):
        # With constant sizes, ONNX Runtime can still fuse a residual sum into the convolution after this.
        filters, height, width = sides
        y = op("Reshape", bands, [0, height + -height % BAND, width, filters])
        y = op("Slice", y, [0], [height], [1]) if height % BAND else y
    else:
        size = op("Shape", x)
        y = op("Reshape", bands, op("Concat", [0, -1], op("Gather", size, [3]), [len(kernels)], axis=0))
        y = op("Slice", y, [0], op("Gather", size, [2]), [1])
    # With the ReLU ahead of it, ONNX Runtime merges the last transposition into the next layer.
    readers = [(reader.op_type, reader.graph) for reader in result.consumers()]
    if readers == [("Relu", graph)] and not result.is_graph_output():
        old, y = [convolution, *result.consumers()], op("Relu", y)
    y = op("Transpose", y, perm=[0, 3, 1, 2])
    ir.convenience.replace_nodes_and_values(graph, convolution, old, op.nodes, old[-1].outputs, [y])


def _convolve(op: Writer, x: ir.Value, kernels: Floats, bias: Sequence[Floats]) -> ir.Value:
    """From [batch, channels, height, width] to [batch, band, row in band, width * filters]."""
    channels, products = kernels.shape[1], []
    for place, (of_rows, of_kernel) in enumerate(zip(_FROM_ROWS, _FROM_KERNEL, strict=True)):
        mixer = np.tile(of_rows[:, None], (channels, 1, 1, 1))
        # The columns get their padding here, as a convolution is slow on each pixel that overlaps its own.
        rows = op("Conv", x, mixer, group=channels, strides=[BAND, 1], pads=[1, 1, BAND, 1])
        offset = bias if place == _BIAS_PLACE else ()
        product = op("Conv", rows, of_kernel[None] @ kernels, *offset)
        products.append(op("Reshape", op("Transpose", product, perm=[0, 2, 3, 1]), [0, 0, 1, -1]))
    return op("MatMul", _TO_BAND, op("Concat", *products, axis=2))
