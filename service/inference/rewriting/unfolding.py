"""An integer network's first convolution, with each window's row of pixels unfolded into channels.

ONNX Runtime's quick integer kernel takes channels four at a time, so three colours fall to one that is half
as quick. The sums stay the same.
"""

import math

import numpy as np
import onnx_ir as ir

from cnnreg.service.inference.batches import Array
from cnnreg.service.inference.rewriting.writer import Writer, known_sides

COLOURS, CHANNEL_BLOCK = 3, 4


def gains(node: ir.Node) -> bool:
    """Whether it convolves a quantized colour image of a fixed size, into a width that suits."""
    if node.op_identifier() != ("", "Conv", "") or "pads" not in node.attributes:
        return False
    image, kernels = (_before_dequantizing(value) for value in node.inputs[:2])
    if len(image) != 3 or not kernels or any(each.const_value is None for each in (*image[1:], *kernels)):
        return False
    zero_point, weights, *weights_zero = (_values(each) for each in (image[2], kernels[0], *kernels[2:]))
    sides = known_sides(node.outputs[0])
    return (
        len(sides) == 3
        and not node.outputs[0].is_graph_output()
        and weights.shape[1] == COLOURS
        and node.attributes.get_int("group", 1) == 1
        and set(node.attributes.get_ints("dilations", [1])) == {1}
        and zero_point.size == 1
        and not np.any(weights_zero)
        and sides[2] * _strides(node)[1] % _window(node, weights.shape[3]) == 0
    )


def replace(convolution: ir.Node) -> None:
    graph, (result,) = convolution.graph, convolution.outputs
    assert graph is not None
    image, scale, zero_point = _before_dequantizing(convolution.inputs[0])
    weights, *weights_grid = _before_dequantizing(convolution.inputs[1])
    kernels, (down, across) = _values(weights), _strides(convolution)
    top, left, bottom, _ = convolution.attributes.get_ints("pads", ())
    window, length = _window(convolution, kernels.shape[3]), known_sides(result)[2] * across * COLOURS
    op, channels = Writer(graph, f"{result.name}.unfolded"), window * COLOURS

    # With the channels last, as the kernel wants them, ONNX Runtime cancels the two transpositions.
    rows = op("Reshape", op("Transpose", image, perm=[0, 2, 3, 1]), [0, 0, -1])
    rows = op("Pad", rows, [0, 0, left * COLOURS, 0, 0, 2 * channels], zero_point)
    # Windows that lie end to end are one slice of a row, so a few slices give them all.
    starts, in_windows = range(0, channels, across * COLOURS), [0, 0, -1, channels]
    slices = [op("Reshape", op("Slice", rows, [at], [at + length], [2]), in_windows) for at in starts]
    windows = op("Reshape", op("Concat", *slices, axis=3), in_windows)
    windows = op("DequantizeLinear", op("Transpose", windows, perm=[0, 3, 1, 2]), scale, zero_point)

    kernels = np.pad(kernels, [(0, 0), (0, 0), (0, 0), (0, window - kernels.shape[3])])
    kernels = kernels.transpose(0, 3, 1, 2).reshape(len(kernels), channels, -1, 1)
    unfolded = op("DequantizeLinear", kernels, *weights_grid, axis=0)
    made = op("Conv", windows, unfolded, *convolution.inputs[2:], pads=[top, 0, bottom, 0], strides=[down, 1])
    graph.insert_before(convolution, op.nodes)
    result.replace_all_uses_with(made)


def _strides(convolution: ir.Node) -> list[int]:
    return list(convolution.attributes.get_ints("strides", [1, 1]))


def _window(convolution: ir.Node, kernel_width: int) -> int:
    """The kernel's width in pixels, rounded up to whole strides and whole blocks of channels."""
    return kernel_width + -kernel_width % math.lcm(_strides(convolution)[1], CHANNEL_BLOCK)


def _values(value: ir.Value) -> Array:
    assert value.const_value is not None
    return value.const_value.numpy()


def _before_dequantizing(value: ir.Value | None) -> list[ir.Value]:
    """The integers, their scale and any zero point; or nothing, if the value is made in another way."""
    node = value.producer() if value else None
    if node is None or node.op_identifier() != ("", "DequantizeLinear", ""):
        return []
    return [each for each in node.inputs if each is not None]
