"""A graph's form for a GPU: in half precision, on pixels that the kernel has normalised already."""

import json
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from cnnreg.service.inference.prepared import NORMALIZATION, SOFTMAX

# From the next on, ONNX Runtime's CUDA provider lacks operators as common as MaxPool.
_NEWEST_OPSET = 21
_TO_PLANES = [0, 3, 1, 2]
_SMALL_TENSOR = 1024  # values; shape inference may need to read one of this size
_LARGEST_HALF = float(np.finfo(np.float16).max)


def to_half_precision(graph: Path) -> bytes:
    """Convert a graph. Its outputs keep their types, and gain the softmax of `logits`.

    The metadata has the gain and bias for each channel of the input.
    """
    model = onnx.load_model_from_string(graph.read_bytes())
    weights = _weights_to_inputs(model.graph)
    if any(each.domain in ("", "ai.onnx") and each.version > _NEWEST_OPSET for each in model.opset_import):
        with suppress(RuntimeError, onnx.version_converter.ConvertError):  # it has an operator that is new
            model = onnx.version_converter.convert_version(model, _NEWEST_OPSET)
    normalization = _take_off_normalization(model.graph)
    _pool_before_relu(model.graph)
    _floats_as_tensors(model.graph)
    del model.graph.value_info[:]
    model = convert_float_to_float16(model, keep_io_types=[output.name for output in model.graph.output])
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
    for node in model.graph.node:
        # The converter retypes the result of a cast to float, but not the cast itself.
        if node.op_type == "Cast" and types.get(node.output[0]) == TensorProto.FLOAT16:
            next(each for each in node.attribute if each.name == "to").i = TensorProto.FLOAT16
    _restore_weights(model.graph, weights)
    _add_softmax(model.graph)
    model.metadata_props.add(key=NORMALIZATION, value=json.dumps(normalization))
    return model.SerializeToString()  # type: ignore[no-any-return]


def _weights_to_inputs(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Take out the large float tensors, which the converters would copy and scan a dozen times."""
    floats = (each for each in graph.initializer if each.data_type == TensorProto.FLOAT)
    weights = {each.name: each for each in floats if np.prod(each.dims) > _SMALL_TENSOR}
    _remove(graph.initializer, weights)
    _remove(graph.input, weights)
    graph.input.extend(
        helper.make_tensor_value_info(name, each.data_type, each.dims) for name, each in weights.items()
    )
    return weights


def _restore_weights(graph: onnx.GraphProto, weights: dict[str, onnx.TensorProto]) -> None:
    """Put them back in half precision, as their inputs now are."""
    _remove(graph.input, weights)
    for name, tensor in weights.items():
        values = numpy_helper.to_array(tensor)
        half = values.clip(-_LARGEST_HALF, _LARGEST_HALF, out=np.empty_like(values, np.float16))
        graph.initializer.append(numpy_helper.from_array(half, name))


def _remove(entries: Any, names: Container[str]) -> None:
    for place in reversed(range(len(entries))):
        if entries[place].name in names:
            del entries[place]


def _take_off_normalization(graph: onnx.GraphProto) -> list[list[float]]:
    """Make the input float, and remove the first steps, as far as they scale and shift each channel."""
    constants = {each.name: each for each in graph.initializer if np.prod(each.dims) in (1, 3)}
    gain, bias, value, planar, is_float = np.ones(3), np.zeros(3), "pixels", False, False
    while node := _only_reader(graph, value):
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Transpose" and not planar and attributes.get("perm") == _TO_PLANES:
            planar = True
        elif node.op_type == "Cast" and attributes["to"] == TensorProto.FLOAT:
            is_float = True
        elif node.op_type in ("Sub", "Mul") and is_float and node.input[1] in constants:
            operand = numpy_helper.to_array(constants[node.input[1]])
            if operand.size == 3 and (0, 0, *operand.shape)[-3 if planar else -1] != 3:
                break
            operand = operand.ravel()
            gain, bias = (gain, bias - operand) if node.op_type == "Sub" else (gain * operand, bias * operand)
        else:
            break
        value = node.output[0]
        graph.node.remove(node)
    (pixels,) = (each for each in graph.input if each.name == "pixels")
    pixels.name, pixels.type.tensor_type.elem_type = "normalized_pixels", TensorProto.FLOAT
    kind = TensorProto.FLOAT if is_float else TensorProto.UINT8
    order = _TO_PLANES if planar else [0, 1, 2, 3]  # ONNX Runtime drops whichever of these changes nothing
    graph.node.insert(
        0, helper.make_node("Cast", [pixels.name], [f"{pixels.name}.cast"], "input.cast", to=kind)
    )
    graph.node.insert(
        1, helper.make_node("Transpose", [f"{pixels.name}.cast"], [value], "input.order", perm=order)
    )
    return [gain.tolist(), bias.tolist()]


def _add_softmax(graph: onnx.GraphProto) -> None:
    """On the host, it would take more CPU than all else that a view needs."""
    for logits in [each for each in graph.output if each.name == "logits"]:  # a backbone has none
        graph.node.append(helper.make_node("Softmax", [logits.name], [SOFTMAX], SOFTMAX, axis=1))
        graph.output.append(helper.make_value_info(SOFTMAX, logits.type))


def _pool_before_relu(graph: onnx.GraphProto) -> None:
    """The same answer, from a quarter of the ReLU's traffic."""
    for relu in graph.node:
        pool = _only_reader(graph, relu.output[0]) if relu.op_type == "Relu" else None
        if pool and pool.op_type == "MaxPool" and len(pool.output) == 1:
            relu.op_type, pool.op_type = pool.op_type, relu.op_type
            relu.attribute.extend(pool.attribute)
            del pool.attribute[:]


def _floats_as_tensors(graph: onnx.GraphProto) -> None:
    """The converter overlooks constants that are given as plain numbers."""
    for node in graph.node:
        if node.op_type == "Constant" and (given := node.attribute[0]).name in (
            "value_float",
            "value_floats",
        ):
            tensor = numpy_helper.from_array(np.array(helper.get_attribute_value(given), np.float32))
            given.CopyFrom(helper.make_attribute("value", tensor))


def _only_reader(graph: onnx.GraphProto, value: str) -> onnx.NodeProto | None:
    """The node that takes the value as its first input, if nothing else may use it."""
    readers = [node for node in graph.node if value in node.input]
    nested = any(each.HasField("g") for node in graph.node for each in node.attribute)
    if nested or len(readers) != 1 or value in [output.name for output in graph.output]:
        return None
    return readers[0] if value not in readers[0].input[1:] else None
