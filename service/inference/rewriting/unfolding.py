"""An integer network's first convolution, with each window's row of pixels unfolded into channels.

ONNX Runtime's quick integer kernel takes channels four at a time, so three colours fall to one that is half
as quick. The sums stay the same.
"""

import math

import numpy as np
import onnx_ir as ir

from cnnreg.service.inference.batches import Array
from cnnreg.service.inference.rewriting.writer import Writer

COLOURS, CHANNEL_BLOCK = 3, 4


def gains(node: ir.Node) -> bool:
    """Whether it convolves a quantized colour image."""
    if node.op_identifier() != ("", "Conv", "") or "pads" not in node.attributes:
        return False
    image, kernels = (_before_dequantizing(value) for value in node.inputs[:2])
    if len(image) != 3 or not kernels or any(each.const_value is None for each in (*image[1:], *kernels)):
        return False
    zero_point, weights, *weights_zero = (_values(each) for each in (image[2], kernels[0], *kernels[2:]))
    return (
        weights.ndim == 4
        and weights.shape[1] == COLOURS
        and node.attributes.get_int("group", 1) == 1
        and set(node.attributes.get_ints("dilations", [1])) == {1}
        and zero_point.size == 1
        and not np.any(weights_zero)
        and not node.outputs[0].is_graph_output()
    )


def replace(convolution: ir.Node) -> None:
    graph, attributes, (result,) = convolution.graph, convolution.attributes, convolution.outputs
    assert graph is not None
    image, scale, zero_point = _before_dequantizing(convolution.inputs[0])
    weights, *weights_grid = _before_dequantizing(convolution.inputs[1])
    kernels, (down, across) = _values(weights), attributes.get_ints("strides", [1, 1])
    (top, left, bottom, right), width = attributes.get_ints("pads", ()), kernels.shape[3]
    op = Writer(graph, f"{result.name}.unfolded")

    # Zeros widen the kernel to whole strides and whole blocks of channels.
    kernels = np.pad(kernels, [(0, 0), (0, 0), (0, 0), (0, -width % math.lcm(across, CHANNEL_BLOCK))])
    kernels = kernels.transpose(0, 3, 1, 2).reshape(len(kernels), -1, kernels.shape[2], 1)
    # With the channels last, as the kernel wants them, ONNX Runtime cancels the two transpositions.
    pixels = op("Transpose", image, perm=[0, 2, 3, 1])
    columns = op("Gather", op("Shape", pixels), [2])
    count = op("Div", op("Add", columns, [left + right - width + across]), [across])
    rows = op("Reshape", pixels, [0, 0, -1])
    windows = _windows(op, rows, count, kernels.shape[1], across * COLOURS, left * COLOURS, zero_point)
    inputs = (
        op("DequantizeLinear", op("Transpose", windows, perm=[0, 3, 1, 2]), scale, zero_point),
        op("DequantizeLinear", kernels, *weights_grid, axis=0),
        *convolution.inputs[2:],
    )
    made = op("Conv", *inputs, pads=[top, 0, bottom, 0], strides=[down, 1])
    graph.insert_before(convolution, op.nodes)
    result.replace_all_uses_with(made)


def _windows(
    op: Writer, rows: ir.Value, count: ir.Value, length: int, step: int, margin: int, fill: ir.Value
) -> ir.Value:
    """From [images, rows, values] to [images, rows, count, length]. The first window begins in the margin.

    Windows that lie end to end are one slice of a row, so a few long slices give them all.
    """
    starts, in_windows = range(0, length, step), [0, 0, -1, length]
    each = op("Div", op("Add", count, [len(starts) - 1]), [len(starts)])
    lacking = op("Sub", op("Mul", each, [length]), op("Gather", op("Shape", rows), [2]))
    pads = op("Concat", [0, 0, margin, 0, 0], op("Add", lacking, [length - margin]), axis=0)
    rows = op("Pad", rows, pads, fill)
    slices = [op("Reshape", op("Slice", rows, [at], [at - length], [2]), in_windows) for at in starts]
    return op("Slice", op("Reshape", op("Concat", *slices, axis=3), in_windows), [0], count, [2])


def _values(value: ir.Value) -> Array:
    assert value.const_value is not None
    return value.const_value.numpy()


def _before_dequantizing(value: ir.Value | None) -> list[ir.Value]:
    """The integers, their scale and any zero point; or nothing, if the value is made in another way."""
    node = value.producer() if value else None
    if node is None or node.op_identifier() != ("", "DequantizeLinear", ""):
        return []
    return [each for each in node.inputs if each is not None]
