"""The tensors that a foreign graph takes and gives."""

from collections.abc import Iterable

import msgspec
import onnx

from cnnreg.errors import InputError, listing

FREE = -1


class TensorSpec(msgspec.Struct, frozen=True):
    name: str
    dtype: str  # as NumPy spells it
    shape: tuple[int, ...]  # FREE where any size will do

    def __str__(self) -> str:
        sizes = ", ".join("?" if size == FREE else str(size) for size in self.shape)
        return f"{self.name!r} ({self.dtype} [{sizes}])"


def image_input(graph: onnx.GraphProto) -> TensorSpec:
    # Old models list their weights among the inputs.
    weights = {initializer.name for initializer in graph.initializer}
    inputs = tensors(value for value in graph.input if value.name not in weights)
    if len(inputs) != 1 or len(inputs[0].shape) != 4:
        raise InputError(
            f"the model must take one batch of images, with four axes; it takes {listing(inputs)}"
        )
    if inputs[0].dtype not in ("float32", "float16", "float64", "uint8"):
        raise InputError(f"the model must take floats or uint8; it takes {inputs[0]}")
    return inputs[0]


def tensors(values: Iterable[onnx.ValueInfoProto]) -> list[TensorSpec]:
    described = []
    for value in values:
        kind = value.type.tensor_type
        if kind.elem_type not in onnx.helper.get_all_tensor_dtypes():
            raise InputError(f"{value.name!r} is not a tensor, so the model is not an image classifier")
        shape = tuple(axis.dim_value if axis.dim_value > 0 else FREE for axis in kind.shape.dim)
        described.append(
            TensorSpec(value.name, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name, shape)
        )
    return described
