"""3x3 convolutions in half the multiplications or fewer, by Winograd's method down the columns.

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

KERNEL = 3
# 7 divides the height of every map in a network for 224 pixels. At other heights, a lower band wastes less.
FIXED_SIZE_BAND, ANY_SIZE_BAND = 7, 4
# Below these, mixing the rows and running forty nodes for one cost what the arithmetic saves.
MIN_CHANNELS, MIN_MULTIPLICATIONS = 64, 30_000_000
# Other widths would take ONNX Runtime out of its blocked layout.
_CHANNEL_BLOCK = 16

# Polynomials are evaluated at the first few of these points and at infinity.
_POINTS = (0, 1, -1, 0.5, -2, -0.5, 2, -0.25)


def _mixtures(band: int) -> list[Floats]:
    """Of the input's rows and of the kernel's for each product, and of the products for each output row."""

    def evaluation(terms: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(_POINTS[: band + 1], terms, increasing=True), np.eye(terms)[-1]])

    exact = np.linalg.inv(evaluation(band + KERNEL - 1)).T, evaluation(KERNEL), evaluation(band).T
    return [matrix.astype(np.float32) for matrix in exact]


def keeps_size(node: ir.Node) -> bool:
    """Whether it is a convolution with constant weights and each output centred on its own input pixel."""
    if node.op_identifier() != ("", "Conv", "") or not (weights := _weights(node)):
        return False
    attributes, reach = node.attributes, [(side - 1) / 2 for side in weights[0].shape[2:]]
    steps = {*attributes.get_ints("strides", [1]), *attributes.get_ints("dilations", [1])}
    return steps == {1} and list(attributes.get_ints("pads", [0, 0] * len(reach))) == 2 * reach


def gains(node: ir.Node) -> bool:
    if not keeps_size(node):
        return False
    kernels = _weights(node)[0]
    return (
        kernels.dtype == np.float32
        and kernels.shape[2:] == (KERNEL, KERNEL)
        and node.attributes.get_int("group", 1) == 1
        and all(count >= MIN_CHANNELS and count % _CHANNEL_BLOCK == 0 for count in kernels.shape[:2])
        and _large_enough(kernels, known_sides(node.outputs[0])[1:])
    )


def _large_enough(kernels: Floats, size: Sequence[int]) -> bool:
    return not size or (size[0] >= FIXED_SIZE_BAND and kernels.size * math.prod(size) >= MIN_MULTIPLICATIONS)


def _weights(convolution: ir.Node) -> list[Floats]:
    """The kernels and any bias; or nothing, if the graph computes one of them."""
    given = [value.const_value for value in convolution.inputs[1:] if value is not None]
    return [] if None in given else [tensor.numpy() for tensor in given if tensor is not None]


def replace(convolution: ir.Node) -> None:
    graph, x, (result,) = convolution.graph, convolution.inputs[0], convolution.outputs
    assert graph is not None
    assert x is not None
    op = Writer(graph, f"{result.name}.winograd")
    kernels, *bias = _weights(convolution)
    filters = len(kernels)
    if sides := known_sides(result):
        _, height, width = sides
        bands, spare = _convolve(op, x, kernels, FIXED_SIZE_BAND), -height % FIXED_SIZE_BAND
        y = op("Reshape", bands, [0, height + spare, width, filters])
        y = op("Slice", y, [0], [height], [1]) if spare else y
    else:
        bands, size = _convolve(op, x, kernels, ANY_SIZE_BAND), op("Shape", x)
        y = op("Reshape", bands, op("Concat", [0, -1], op("Gather", size, [3]), [filters], axis=0))
        y = op("Slice", y, [0], op("Gather", size, [2]), [1])
    # The bias is added by a convolution, with which ONNX Runtime merges the transposition before it, and any
    # residual sum and ReLU after it.
    y = op("Transpose", y, perm=[0, 3, 1, 2])
    y = op("Conv", y, np.ones((filters, 1, 1, 1), np.float32), *bias, group=filters)
    ir.convenience.replace_nodes_and_values(graph, convolution, [convolution], op.nodes, [result], [y])


def _convolve(op: Writer, x: ir.Value, kernels: Floats, band: int) -> ir.Value:
    """From [batch, channels, height, width] to [batch, band, row in band, width * filters]."""
    from_rows, from_kernel, to_band = _mixtures(band)
    channels, products = kernels.shape[1], []
    for of_rows, of_kernel in zip(from_rows, from_kernel, strict=True):
        first, last = np.flatnonzero(of_rows.round(6))[[0, -1]].tolist()  # the rows that it reads
        mixer = np.tile(of_rows[first : last + 1, None], (channels, 1, 1, 1))
        # Padding the sides here spares the next convolution its slow path for pixels at an edge.
        rows = op("Conv", x, mixer, group=channels, strides=[band, 1], pads=[1 - first, 1, last - 1, 1])
        product = op("Conv", rows, of_kernel[None] @ kernels)
        products.append(op("Reshape", op("Transpose", product, perm=[0, 2, 3, 1]), [0, 0, 1, -1]))
    return op("MatMul", to_band, op("Concat", *products, axis=2))
