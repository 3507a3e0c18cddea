"""Finding the end of a classifier's graph: its closing activation, and the layer that gives the scores."""

from collections.abc import Set

import onnx_ir as ir

from cnnreg.converters.importing.building import RESHAPING, Builder, computed_from

_POOLING = {"GlobalAveragePool", "AveragePool", "ReduceMean"}
# What may lie between the output layer and the scores, given that its other operands are constants.
_AFTER_THE_LAYER = {
    *RESHAPING,
    *_POOLING,
    *("Softmax", "LogSoftmax", "Sigmoid", "Relu", "Add", "Sub", "Mul", "Div", "BatchNormalization"),
    *("QuantizeLinear", "DequantizeLinear"),
}


def closing_activation(scores: ir.Value) -> ir.Node | None:
    """The Softmax or Sigmoid that gives these scores, if one does."""
    node = scores.producer()
    while node and node.op_type in RESHAPING and node.inputs[0]:
        node = node.inputs[0].producer()
    return node if node and node.op_type in ("Softmax", "Sigmoid") else None


def add_features(graph: ir.Graph) -> None:
    """Add an output for what the output layer reads, if that layer can be found."""
    build = Builder()
    features = [
        build.spatial_mean(source) if layer == "Conv" else build("Flatten", source)
        for layer, source in _output_layers(graph.outputs[0], computed_from(graph, graph.inputs))
    ]
    if features:
        graph.outputs.append(build("Concat", *features, axis=1) if len(features) > 1 else features[0])
        graph.outputs[-1].type = ir.TensorType(graph.outputs[0].dtype or ir.DataType.FLOAT)
        graph.extend(build.nodes)


def _output_layers(
    scores: ir.Value, variable: Set[ir.Value], summed: bool = False
) -> list[tuple[str, ir.Value]]:
    """Each one's operator and input. A distilled network adds up the scores of two."""
    pooled = False
    while node := scores.producer():
        operands = node.inputs[:1] if node.op_type == "Reshape" else node.inputs
        match node.op_type, [each for each in operands if each and each in variable]:
            case "Conv", [source]:
                return [(node.op_type, source)]
            case "Gemm" | "MatMul", [source] if source is node.inputs[0] and not pooled:
                return [(node.op_type, source)]
            case "Add", [first, second] if not pooled and not summed:
                layers = [_output_layers(each, variable, summed=True) for each in (first, second)]
                return layers[0] + layers[1] if all(layers) else []
            case operator, [source] if operator in _AFTER_THE_LAYER:
                scores, pooled = source, pooled or operator in _POOLING
            case _:
                break
    return []
