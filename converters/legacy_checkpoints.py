"""Checkpoints in the format of torch before 1.6, such as torchvision's VGGs, read without running any code.

torch 2.16 reads them only by running their pickle. A file is five pickles (a magic number, a version, the
machine, the checkpoint, and the keys of its storages), then each storage's length and little-endian numbers.
"""

import os
import pickle
from collections import OrderedDict
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

_MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)[2:]  # without the protocol, which may be another
_DTYPES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
# Plain data that checkpoints hold beside the weights.
_IGNORED = {
    "argparse.Namespace",
    "collections.Counter",
    "_codecs.encode",
    *(f"{module}.set" for module in ("builtins", "__builtin__")),
    *(f"numpy.{name}" for name in ("dtype", "core.multiarray.scalar", "_core.multiarray.scalar")),
    *("torch.Size", "torch.device", *map(str, _DTYPES.values())),
}


def is_legacy_checkpoint(start: bytes) -> bool:
    """Whether a file that starts with these 32 bytes is in this format."""
    return start.startswith(b"\x80") and _MAGIC in start


def read_legacy_checkpoint(file: BinaryIO) -> object:
    """The checkpoint's dictionaries and the tensors in them. Any other value in it is a placeholder."""
    dtypes: dict[str, torch.dtype] = {}
    *_, checkpoint, keys = [_Unpickler(file, dtypes).load() for _ in range(5)]
    storages = {key: _read_storage(file, dtypes[key]) for key in keys}
    restored: dict[int, object] = {}  # by id, as a pickle may hold one dictionary any number of times

    def restore(value: object) -> object:
        if isinstance(value, _StoredTensor):
            return value.view_of(storages)
        if not isinstance(value, dict):
            return value
        if id(value) not in restored:
            restored[id(value)] = {key: restore(inner) for key, inner in dict.items(value)}
        return restored[id(value)]

    return restore(checkpoint)


def _read_storage(file: BinaryIO, dtype: torch.dtype) -> Tensor:
    size = int.from_bytes(file.read(8), "little") * dtype.itemsize
    if size > os.fstat(file.fileno()).st_size - file.tell():
        raise EOFError("a storage is cut short")
    return torch.frombuffer(bytearray(file.read(size)), dtype=dtype) if size else torch.empty(0, dtype=dtype)


class _Storage(NamedTuple):
    key: str
    offset: int


class _StoredTensor:
    """Where a tensor lies in a storage. Stands for each of the ways in which torch has pickled one."""

    def __init__(self, *state: Any) -> None:
        self.__setstate__(state)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        is_parameter = state and isinstance(state[0], _StoredTensor)
        self.layout: tuple[Any, ...] = state[0].layout if is_parameter else state[:4]

    def view_of(self, storages: dict[str, Tensor]) -> Tensor:
        storage, offset, shape, strides = self.layout
        return storages[storage.key].as_strided(shape, strides, storage.offset + offset)  # checks the bounds


class _Placeholder:
    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _Unpickler(pickle.Unpickler):
    """Imports nothing: each name that a pickle may use leads to a stand-in that only holds data."""

    def __init__(self, file: BinaryIO, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="latin-1")  # Python 2's strings may hold any bytes
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_parameter":
                return _StoredTensor
            case "torch.nn.parameter", "Parameter":
                return _StoredTensor
            case "torch" | "torch.cuda", _ if name.endswith("Tensor") and name[:-6] in _DTYPES:
                return _StoredTensor
            case "torch" | "torch.cuda", _ if name.endswith("Storage") and name[:-7] in _DTYPES:
                return _DTYPES[name[:-7]]
        if f"{module}.{name}" in _IGNORED:
            return _Placeholder
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")  # in torch's words

    def persistent_load(self, pid: Any) -> _Storage:
        _, dtype, key, _, _, view = pid
        self._dtypes[key] = dtype
        return _Storage(key, view[1] if view else 0)
