"""From a float graph and calibration crops to a graph of QuantizeLinear and DequantizeLinear pairs.

ONNX Runtime fuses those with the layers between them into integer kernels when it loads the graph.
"""

from collections.abc import Iterable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import numpy_helper
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData

from cnnreg.converters.quantization.calibration import Range, calibrate
from cnnreg.converters.quantization.rounding import round_weights
from cnnreg.converters.quantization.statistics import Moments
from cnnreg.converters.runtime import CpuSession
from cnnreg.converters.scratch import scratch_folder
from cnnreg.errors import ConflictError

Constants = Mapping[str, onnx.TensorProto]

_FLOAT = onnx.TensorProto.FLOAT
_SCORES = ("logits", "score_map", "class_maps")
_LARGEST_BIAS = 2**30  # steps: half of what 32 bits hold, which leaves room for the products
_LAYERS = {"Conv", "Gemm"}
_BETWEEN_LAYERS = {"Relu", "Clip", "Add", "Concat", "MaxPool", "AveragePool"}


def quantize_graph(path: Path, batches: Iterable[NDArray[np.uint8]]) -> bytes:
    model = _simplified(path)
    constants = {constant.name: constant for constant in model.graph.initializer}
    nodes = _trunk(model.graph, constants)
    layers = [node for node in nodes if node.op_type in _LAYERS]
    if not layers:
        raise ConflictError("the model has no float32 layers before its class layer, so nothing to quantize")

    tensors = {name for node in nodes for name in (*node.input, *node.output) if name} - constants.keys()
    ranges, moments = calibrate(model, batches, tensors, {layer.input[0] for layer in layers})
    grids = {}
    for layer in layers:
        grid = _round(model.graph, layer, moments[layer.input[0]], ranges[layer.input[0]], constants)
        grids[layer.input[1]] = grid
    _speed_up_normalization(model.graph, constants)
    quantizer = QDQQuantizer(
        model,
        per_channel=True,
        reduce_range=True,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=[*_LAYERS, *_BETWEEN_LAYERS],
        extra_options={"TensorQuantOverrides": grids},
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    return bytes(quantizer.model.model.SerializeToString())


def _simplified(path: Path) -> onnx.ModelProto:
    """With constants and batch normalisation folded, and each node named."""
    with scratch_folder() as scratch:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(scratch / "simplified.onnx")
        CpuSession(path, options)
        model = onnx.shape_inference.infer_shapes(onnx.load(options.optimized_model_filepath))
    model.opset_import.sort(key=lambda opset: opset.domain)
    del model.opset_import[1:]  # ONNX Runtime lists every domain that it knows
    for number, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_{number}"
    return model


def _trunk(graph: onnx.GraphProto, constants: Constants) -> list[onnx.NodeProto]:
    """The nodes to quantize. The class layer stays in floats: it costs little, and 8-bit logits would tie."""
    floats = {each.name for each in graph.value_info if each.type.tensor_type.elem_type == _FLOAT}
    floats |= {each.name for each in graph.output}
    # Only what leads to the scores counts: `unfamiliarity` has layers of its own, which stay in floats.
    scoring, before_a_layer = set(_SCORES), set[str]()
    for node in reversed(graph.node):
        if scoring.intersection(node.output):
            scoring.update(node.input)
            if node.op_type in (*_LAYERS, "MatMul") or before_a_layer.intersection(node.output):
                before_a_layer.update(node.input)
    trunk, after_a_layer, candidates = [], set[str](), before_a_layer & floats
    for node in graph.node:
        joins_layers = node.op_type in _BETWEEN_LAYERS and after_a_layer.intersection(node.input)
        if (joins_layers or _is_plain_layer(node, constants)) and node.output[0] in candidates:
            trunk.append(node)
        if node.op_type in _LAYERS or after_a_layer.intersection(node.input):
            after_a_layer.update(node.output)
    # The sliding form of a global average stays in floats, as the global one does.
    read = {name for node in trunk for name in node.input}
    return [node for node in trunk if node.op_type != "AveragePool" or node.output[0] in read]


def _is_plain_layer(node: onnx.NodeProto, constants: Constants) -> bool:
    if node.op_type not in _LAYERS or not all(name in constants for name in node.input[1:]):
        return False
    settings = _attributes(node)
    scaled = (settings.get("alpha", 1), settings.get("beta", 1), settings.get("transA", 0)) != (1, 1, 0)
    return len(constants[node.input[1]].dims) in (2, 4) and not scaled


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def _round(
    graph: onnx.GraphProto, layer: onnx.NodeProto, inputs: Moments, extent: Range, constants: Constants
) -> list[Any]:
    """Give a layer rounded weights and a corrected bias of its own. Returns their grid, for the quantizer."""
    weights = numpy_helper.to_array(constants[layer.input[1]])
    bias = numpy_helper.to_array(constants[layer.input[2]]).ravel() if len(layer.input) > 2 else 0
    axis = int(layer.op_type == "Gemm" and not _attributes(layer).get("transB"))
    by_output = weights.swapaxes(0, axis)
    # The bias is stored in steps of the weights' times the input's, and a dead channel's would overflow.
    least_steps = np.abs(bias) / _LARGEST_BIAS / max(float(extent[1] - extent[0]) / 255, 1e-12)
    rounded = round_weights(
        by_output if weights.ndim == 4 else by_output[..., None, None], inputs, least_steps
    )
    replacements = {
        f"{layer.name}_weights": rounded.weights.reshape(by_output.shape).swapaxes(0, axis),
        f"{layer.name}_bias": bias - rounded.drift,
    }
    layer.input[1:] = replacements
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in replacements.items())
    zero = np.array(0, np.int8)
    return [{"axis": axis, "scale": np.array(step), "zero_point": zero} for step in rounded.steps]


def _speed_up_normalization(graph: onnx.GraphProto, constants: Constants) -> None:
    """Integer kernels put channels last, where broadcasting three values at a time is ten times slower.

    So the mean and std get the shape of a whole image. Where that shape is free, each becomes a
    BatchNormalization, which keeps its channels first.
    """
    shapes = {each.name: each.type.tensor_type.shape.dim[1:] for each in graph.value_info}
    for node in takewhile(lambda node: node.op_type not in _LAYERS, graph.node):
        if node.op_type not in ("Sub", "Mul", "Div") or node.input[1] not in constants:
            continue
        operand = numpy_helper.to_array(constants[node.input[1]])
        shape = [axis.dim_value for axis in shapes.get(node.output[0], ())]
        if len(shape) != 3 or operand.size != 3:
            continue
        if all(shape):
            operands = [np.broadcast_to(operand, (1, *shape))]
        elif operand.shape[-3:] == (3, 1, 1) and node.op_type != "Div":
            ones, zeros, levels = np.ones(3, np.float32), np.zeros(3, np.float32), operand.ravel()
            operands = [ones, zeros, levels, ones] if node.op_type == "Sub" else [levels, zeros, zeros, ones]
            node.op_type = "BatchNormalization"
            node.attribute.append(onnx.helper.make_attribute("epsilon", 0.0))
        else:
            continue
        node.input[1:] = [f"{node.name}_operand{number}" for number in range(len(operands))]
        graph.initializer.extend(map(numpy_helper.from_array, operands, node.input[1:], strict=True))
