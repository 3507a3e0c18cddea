"""A graph's half-precision form, with the same inputs and outputs."""

from pathlib import Path

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16


def to_half_precision(graph: Path) -> bytes:
    model = convert_float_to_float16(onnx.load_model_from_string(graph.read_bytes()), keep_io_types=True)
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.value_info}
    for node in model.graph.node:
        # The converter retypes the result of a cast to float, such as the pixels', but not the cast itself.
        if node.op_type == "Cast" and types.get(node.output[0]) == onnx.TensorProto.FLOAT16:
            next(each for each in node.attribute if each.name == "to").i = onnx.TensorProto.FLOAT16
    return model.SerializeToString()  # type: ignore[no-any-return]
