"""Rewriting a foreign graph to our contract: any number of uint8 `pixels` in, `logits` and `features` out."""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from cnnreg.converters.importing.building import Builder, name_output, to_proto
from cnnreg.converters.importing.conventions import LUMA, InputConversion
from cnnreg.converters.importing.heads import add_features, closing_activation
from cnnreg.converters.importing.trial import LOWEST_LOGIT, TrialRun

# Joins the graph to a batch of prepared images, and returns its outputs.
Batching = Callable[[Builder, ir.Graph, ir.Value, InputConversion], list[ir.Value]]


def wrap(
    source: onnx.ModelProto, feed: InputConversion, trial: TrialRun, batching: Batching
) -> onnx.ModelProto:
    """Rewrite a graph to our contract. The width of `features`, a backbone's only output, is left open."""
    model = _only(source, trial.output)
    as_logits = trial.kind == "logits" or (trial.kind == "probabilities" and _undo_activation(model, trial))
    if trial.kind != "features":
        add_features(model.graph)
    build = Builder()
    pixels = ir.val("pixels", ir.DataType.UINT8, ["n", *feed.preprocessing.crop_size, 3])
    results = batching(build, model.graph, _prepare(build, pixels, feed), feed)
    results = [build("Cast", each, to=ir.DataType.FLOAT) for each in results]

    outputs = []
    if trial.kind != "features":
        logits = build("Reshape", results.pop(0), np.array([-1, trial.scores.shape[1]]))
        logits = logits if as_logits else _logits(build, logits, trial)
        if trial.binary:
            logits = build("Mul", logits, np.array([-0.5, 0.5], np.float32))
        outputs.append(name_output(logits, "logits", ["n", trial.classes]))
    outputs += [name_output(build("Flatten", each), "features", ["n", "width"]) for each in results]

    weights = [model.graph.initializers.pop(name) for name in list(model.graph.initializers)]
    opsets = {"": model.opset_imports[""]}
    model.graph = ir.Graph(
        [pixels], outputs, nodes=build.nodes, initializers=weights, opset_imports=opsets, name="imported"
    )
    return to_proto(model)


def as_it_is(build: Builder, graph: ir.Graph, images: ir.Value, _feed: InputConversion) -> list[ir.Value]:
    graph.inputs.pop().replace_all_uses_with(images)
    outputs, nodes = _detach(graph)
    build.nodes += nodes
    return outputs


def with_free_reshapes(
    build: Builder, graph: ir.Graph, images: ir.Value, feed: InputConversion
) -> list[ir.Value]:
    """Free the batch size that exporters write into the first place of constant shapes, as in [1, 9216]."""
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


def one_by_one(build: Builder, graph: ir.Graph, images: ir.Value, _feed: InputConversion) -> list[ir.Value]:
    """Loop over the images. That suits any graph that takes one, but a GPU gains nothing from a batch."""
    outputs, nodes = _detach(graph)
    body = ir.Graph([graph.inputs.pop()], outputs, nodes=nodes, name="one_image")
    singles = build("Unsqueeze", images, np.array([1]))
    scan = ir.node("Scan", [singles], {"body": body, "num_scan_inputs": 1}, num_outputs=len(outputs))
    build.nodes.append(scan)
    return list(scan.outputs)


def _detach(graph: ir.Graph) -> tuple[list[ir.Value], list[ir.Node]]:
    """Take a graph's outputs and nodes out of it, for use in another."""
    outputs, nodes = list(graph.outputs), list(graph)
    graph.outputs.clear()
    graph.remove(nodes)
    return outputs, nodes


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


def _undo_activation(model: ir.Model, trial: TrialRun) -> bool:
    """Make a closing Softmax or Sigmoid give logits, which keep the ranks of improbable classes too."""
    node = closing_activation(model.graph.outputs[0])
    if node:
        node.op_type = "Identity" if trial.sigmoid else "LogSoftmax"
    return node is not None


def _logits(build: Builder, probabilities: ir.Value, trial: TrialRun) -> ir.Value:
    def log(value: ir.Value) -> ir.Value:
        return build("Max", build("Log", value), np.array(LOWEST_LOGIT, np.float32))

    if not trial.sigmoid:
        return log(probabilities)
    rest = build("Relu", build("Sub", np.array(1, np.float32), probabilities))
    return build("Sub", log(probabilities), log(rest))


def _prepare(build: Builder, pixels: ir.Value, feed: InputConversion) -> ir.Value:
    """`InputConversion.prepare`, as operators."""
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
