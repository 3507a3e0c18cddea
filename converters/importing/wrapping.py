"""Rewriting a foreign graph to our contract: uint8 `pixels` in, any number of them, and `logits` out."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from cnnreg.converters.importing.conventions import LUMA, Feed

_RESHAPING = {"Identity", "Dropout", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
# Clamping the logarithm, not the probability, needs no constant too small for half precision.
LOWEST_LOGIT = -80.0

# Joins the graph to a batch of prepared images, and returns the scores.
Batching = Callable[["Builder", ir.Graph, ir.Value, Feed], ir.Value]


class Builder:
    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def __call__(
        self, operator: str, *inputs: ir.Value | np.ndarray[Any, Any], **attributes: Any
    ) -> ir.Value:
        values = [x if isinstance(x, ir.Value) else self("Constant", value=ir.tensor(x)) for x in inputs]
        self.nodes.append(ir.node(operator, values, attributes))
        return self.nodes[-1].outputs[0]


def wrap(
    source: onnx.ModelProto, feed: Feed, output: str, classes: int, probabilities: bool, batching: Batching
) -> bytes:
    model = _only(source, output)
    needs_logarithm = probabilities and not _softmax_to_log(model.graph.outputs[0])
    build, crop = Builder(), feed.preprocessing.crop
    pixels = ir.val("pixels", ir.DataType.UINT8, ["n", crop, crop, 3])
    scores = batching(build, model.graph, _prepare(build, pixels, feed), feed)
    scores = build("Cast", scores, to=ir.DataType.FLOAT)
    if needs_logarithm:
        scores = build("Max", build("Log", scores), np.array(LOWEST_LOGIT, np.float32))
    logits = build("Reshape", scores, np.array([-1, classes]))
    logits.name, logits.dtype, logits.shape = "logits", ir.DataType.FLOAT, ir.Shape(["n", classes])

    weights = [model.graph.initializers.pop(name) for name in list(model.graph.initializers)]
    opsets = {"": model.opset_imports[""]}
    model.graph = ir.Graph(
        [pixels], [logits], nodes=build.nodes, initializers=weights, opset_imports=opsets, name="imported"
    )
    for tidy in (passes.NameFixPass, passes.RemoveUnusedNodesPass, passes.LiftConstantsToInitializersPass):
        tidy()(model)
    return bytes(ir.to_proto(model).SerializeToString())


def as_it_is(build: Builder, graph: ir.Graph, images: ir.Value, _feed: Feed) -> ir.Value:
    graph.inputs.pop().replace_all_uses_with(images)
    scores, nodes = graph.outputs.pop(), list(graph)
    graph.remove(nodes)
    build.nodes += nodes
    return scores


def with_free_reshapes(build: Builder, graph: ir.Graph, images: ir.Value, feed: Feed) -> ir.Value:
    """Exporters write a fixed batch size into the first place of constant shapes, as in [1, 9216]."""
    from_images = {graph.inputs[0]}
    for node in graph:
        if from_images.isdisjoint(node.inputs):
            continue
        from_images.update(node.outputs)
        target = node.inputs[1] if node.op_type == "Reshape" else None
        constant = ir.convenience.get_const_tensor(target) if target else None
        if constant is not None and (shape := constant.numpy().tolist())[:1] == [feed.batch]:
            copy_or_infer = 0 if -1 in shape else -1
            node.replace_input_with(1, build("Constant", value_ints=[copy_or_infer, *shape[1:]]))
            node.attributes.pop("allowzero", None)
    return as_it_is(build, graph, images, feed)


def one_by_one(build: Builder, graph: ir.Graph, images: ir.Value, _feed: Feed) -> ir.Value:
    """Right for any graph that takes one image, but a GPU gains nothing from a batch."""
    nodes = list(graph)
    graph.remove(nodes)
    body = ir.Graph([graph.inputs.pop()], [graph.outputs.pop()], nodes=nodes, name="one_image")
    return build("Scan", build("Unsqueeze", images, np.array([1])), body=body, num_scan_inputs=1)


def _only(source: onnx.ModelProto, output: str) -> ir.Model:
    """The part of a model that computes one output, with no record of shapes, which hold the batch size."""
    model = ir.from_proto(source)
    graph = model.graph
    graph.outputs[:] = [value for value in graph.outputs if value.name == output][:1]
    passes.RemoveInitializersFromInputsPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    graph.sort()
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    return model


def _softmax_to_log(scores: ir.Value) -> bool:
    """Turn a closing Softmax into LogSoftmax, which keeps the ranks of improbable classes too."""
    node = scores.producer()
    while node and node.op_type in _RESHAPING and node.inputs[0]:
        node = node.inputs[0].producer()
    if not node or node.op_type != "Softmax":
        return False
    node.op_type = "LogSoftmax"
    return True


def _prepare(build: Builder, pixels: ir.Value, feed: Feed) -> ir.Value:
    """`Feed.prepare`, as operators."""
    planar = feed.layout == "nchw"
    by_channel = (-1, 1, 1) if planar else (-1,)
    levels = build("Cast", pixels, to=ir.DataType.FLOAT)
    if feed.channels == "grey":
        levels = build("MatMul", levels, LUMA)
    if planar:
        levels = build("Transpose", levels, perm=[0, 3, 1, 2])
    levels = build("Mul", build("Sub", levels, feed.shift.reshape(by_channel)), feed.gain.reshape(by_channel))
    if feed.channels == "bgr":
        levels = build("Gather", levels, np.array([2, 1, 0]), axis=1 if planar else 3)
    if feed.tensor.dtype == "uint8":
        levels = build("Round", levels)
    if feed.tensor.dtype != "float32":
        levels = build("Cast", levels, to=ir.DataType.from_numpy(np.dtype(feed.tensor.dtype)))
    return levels
