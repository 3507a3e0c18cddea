"""The protocol's tensors, to and from NumPy. A BYTES tensor is an array of objects."""

import math
import struct
from collections.abc import Mapping

import numpy as np

from cnnreg.errors import UsageError, listing
from cnnreg.limits import check_image_count
from cnnreg.protos import open_inference_pb2 as pb
from cnnreg.service.inference.batches import Array
from cnnreg.service.inference.signatures import datatype

Parameters = Mapping[str, bool | int | float | str]

_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}
_LENGTH = struct.Struct("<I")
# What an image can come as: the little-endian dtype of its raw form, and the field of its typed form.
_INPUT_TYPES = {
    "BYTES": ("O", "bytes_contents"),
    "UINT8": ("u1", "uint_contents"),
    "FP16": ("<f2", None),
    "FP32": ("<f4", "fp32_contents"),
    "FP64": ("<f8", "fp64_contents"),
}


def set_parameters(message: Mapping[str, pb.InferParameter], values: Parameters) -> None:
    for name, value in values.items():
        setattr(message[name], _PARAMETER_FIELDS[type(value)], value)


def input_type(name: str) -> tuple[str, str | None]:
    """A datatype's NumPy dtype, and its field in typed contents."""
    if name not in _INPUT_TYPES:
        raise UsageError(f"an input's datatype is one of {listing(_INPUT_TYPES)}, not {name[:40]!r}")
    return _INPUT_TYPES[name]


def unpack(tensor: pb.InferTensor, raw: bytes | None) -> Array:
    """An input as an array. Nothing is allocated on the word of the shape alone."""
    dtype, field = input_type(tensor.datatype)
    if not 1 <= len(tensor.shape) <= 4 or min(tensor.shape) < 1:
        raise UsageError(
            f"an input has one to four axes, none of them empty, not [{listing(tensor.shape, 8)}]"
        )
    count = math.prod(tensor.shape)
    typed = getattr(tensor.contents, field) if field else []
    values: Array | None
    if tensor.datatype == "BYTES":
        check_image_count(count)
        values = np.array(list(typed[: count + 1]) if raw is None else _split(raw, count), object)
    elif raw is not None:
        values = np.frombuffer(raw, dtype) if len(raw) == count * np.dtype(dtype).itemsize else None
    else:
        values = np.asarray(typed)
        if tensor.datatype == "UINT8" and values.max(initial=0) > 255:
            raise UsageError("the UINT8 input holds a number above 255")
    if values is None or values.size != count:
        raise UsageError(
            f"the input is not the {count:,} {tensor.datatype} elements of its shape, {list(tensor.shape)}"
        )
    return values.astype(dtype, copy=False).reshape(tuple(tensor.shape))


def _split(raw: bytes, count: int) -> list[bytes]:
    elements, end = list[bytes](), 0
    while len(elements) < count and end + _LENGTH.size <= len(raw):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        elements.append(raw[start:end])
    if end != len(raw):
        raise UsageError(
            f"the raw input is not {count} BYTES elements, each a little-endian uint32 length and a file"
        )
    return elements


def pack(name: str, values: Array) -> tuple[pb.InferTensor, bytes]:
    """An output's description and its raw contents. BYTES outputs are text."""
    tensor = pb.InferTensor(name=name, datatype=datatype(values.dtype.name), shape=values.shape)
    if tensor.datatype != "BYTES":
        return tensor, values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
    texts = (text.encode() for text in values.flat)
    return tensor, b"".join(_LENGTH.pack(len(text)) + text for text in texts)
