"""Takes a batch through a network's early layers one image at a time.

Early layers have large maps and few weights, so a batch only pushes the maps out of the cache. Late layers
have many weights, which a batch fetches once for all its images.
"""

import math
from collections.abc import Sequence
from itertools import dropwhile

import onnx_ir as ir

from cnnreg.service.inference.rewriting.writer import Writer, constant, known_sides

# These treat each image by itself, given that they keep the batch's axis.
_LAYERS = {"Conv", "BatchNormalization", "Relu", "Clip", "LRN", "MaxPool", "AveragePool", "Add", "Concat"}
# Fewer values than these stay in the cache anyway.
MIN_SAVING = 2**19


def early_layers(graph: ir.Graph) -> Sequence[ir.Node]:
    """The layers from the first convolution on whose maps most outweigh their weights."""
    nodes = list(dropwhile(lambda node: node.op_type != "Conv", graph))
    start = nodes[0].inputs[0] if nodes else None
    if start is None or start.dtype != ir.DataType.FLOAT or not known_sides(start):
        return []
    if isinstance(batch := _batch(start), int):
        return []
    passed, live, saving, savings = set[ir.Node](), {start}, 0, {0: MIN_SAVING}
    for count, node in enumerate(nodes, 1):
        given, result = [value for value in node.inputs if value is not None], node.outputs[0]
        weights = [value.const_value for value in given if value.const_value is not None]
        if (
            node.domain
            or node.op_type not in _LAYERS
            or len(node.outputs) > 1
            or result.is_graph_output()
            or _batch(result) != batch
            or any(value.const_value is None and value not in live for value in given)
        ):
            break
        passed.add(node)
        live = {value for value in (*live, result) if not passed.issuperset(value.consumers())}
        if node.op_type == "Conv":
            saving += math.prod(known_sides(result)) - sum(each.size for each in weights)
        if live == {result}:  # the rest of the graph needs nothing else
            savings[count] = saving
    # On a tie the longer run wins, so that a ReLU or a pooling stays with its convolution.
    return nodes[: max(reversed(savings), key=savings.__getitem__)]


def _batch(value: ir.Value) -> object:
    return value.shape[0] if value.shape else None


def loop_over_images(graph: ir.Graph, layers: Sequence[ir.Node]) -> None:
    """Move the layers into the body of a Scan."""
    start, end = layers[0].inputs[0], layers[-1].outputs[0]
    assert start is not None
    image = ir.Value(name=f"{start.name}.one", type=start.type, shape=ir.Shape([1, *known_sides(start)]))
    body = ir.Graph([image], [], nodes=[], name="early_layers")
    op = Writer(graph, f"{end.name}.loop")
    y = op("Squeeze", op("Scan", op("Unsqueeze", start, [1]), body=body, num_scan_inputs=1), [1])
    graph.insert_before(layers[0], op.nodes)
    end.replace_all_uses_with(y)
    graph.remove(layers)
    for node in layers:
        (result,) = node.outputs
        for place, value in enumerate(node.inputs):
            if value is start:
                node.replace_input_with(place, image)
            elif value is not None and value.const_value is not None:
                # ONNX Runtime lays out for its quick kernels only the weights that the body itself holds.
                own = constant(body, value.const_value.numpy(), f"{result.name}.scan.{place}")
                node.replace_input_with(place, own)
        result.shape = ir.Shape([1, *known_sides(result)])
    body.extend(layers)
    body.outputs.append(end)
