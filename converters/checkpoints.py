"""Reading the tensors of a safetensors or torch file, without running any code in it.

torch's own safe loader refuses a file that holds any object it doesn't know, such as a script's settings, and
can't read the format from before torch 1.6. Here every such object becomes an inert placeholder.

A torch file is a zip archive with a pickle and a file for each storage. Before 1.6 it was five pickles
(a magic number, a version, the machine, the checkpoint, the keys of its storages), then each storage's length
and numbers.
"""

import os
import pickle
import tarfile
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any, BinaryIO, ClassVar, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from cnnreg.errors import InputError

Weights = dict[str, Tensor]

_OLD_MAGIC = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)[
    2:
]  # without the protocol, which may be another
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
_RESAVE = "where you trust it, load it and save `model.state_dict()` with a current torch"


def read_weights(path: Path) -> Weights:
    """Every tensor in the file, under the keys that lead to it, joined by dots."""
    with path.open("rb") as file:
        start = file.read(32)
        file.seek(0)
        try:
            if start.startswith(b"\x80") and _OLD_MAGIC in start:
                return _read_old(file, path)
            if start[8:9] == b"{":  # the length of a JSON header, then the header
                return safetensors.torch.load_file(path)
            return _read_zip(file, path)
        except InputError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise InputError(f"{path} {_why_unreadable(path, start)}") from error


def _read_zip(file: BinaryIO, path: Path) -> Weights:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        root = names[0].partition("/")[0]
        if f"{root}/constants.pkl" in names:
            raise InputError(f"{path} is a TorchScript program, which is never run: {_RESAVE}")
        if f"{root}/data.pkl" not in names:
            raise InputError(
                f"{path} is a zip archive that torch didn't write: unpack it, and give the weights"
            )
        dtypes: dict[str, torch.dtype] = {}
        checkpoint = _Unpickler(archive.open(f"{root}/data.pkl"), dtypes).load()
        return _tensors(
            checkpoint, cache(lambda key: _numbers(archive.read(f"{root}/data/{key}"), dtypes[key])), path
        )


def _read_old(file: BinaryIO, path: Path) -> Weights:
    dtypes: dict[str, torch.dtype] = {}
    *_, checkpoint, keys = [_Unpickler(file, dtypes).load() for _ in range(5)]
    storages = {}
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        if size > os.fstat(file.fileno()).st_size - file.tell():
            raise EOFError("a storage is cut short")
        storages[key] = _numbers(file.read(size), dtypes[key])
    return _tensors(checkpoint, storages.__getitem__, path)


def _numbers(content: bytes, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=dtype) if content else torch.empty(0, dtype=dtype)


def _tensors(checkpoint: object, storage: Callable[[str], Tensor], path: Path) -> Weights:
    visited: set[int] = set()  # a pickle may hold one dictionary any number of times, or within itself
    objects: list[str] = []

    def walk(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, _StoredTensor):
            yield ".".join(keys), value.view_of(storage)
        elif isinstance(value, dict | list | tuple) and id(value) not in visited:
            visited.add(id(value))
            if isinstance(value, _Placeholder) and value.is_module:
                objects.append(value.name)
            for key, inner in dict.items(value) if isinstance(value, dict) else enumerate(value):
                yield from walk(inner, (*keys, str(key) if isinstance(key, str | int) else "?"))

    weights = dict(walk(checkpoint, ()))
    if objects and not any(key.endswith("weight") for key in weights):
        raise InputError(f"{path} holds a whole pickled model ({objects[0]}), which is never run: {_RESAVE}")
    return weights


def _why_unreadable(path: Path, start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "is only a Git LFS pointer: run `git lfs pull` in its repository"
    if _is_tar(path):
        return f"is a tar archive, which torch can't read safely: {_RESAVE}"
    return "is not a whole .safetensors or .pth file: if it was downloaded or copied, fetch it again"


def _is_tar(path: Path) -> bool:
    try:
        with tarfile.open(path, "r:") as archive:
            return archive.next() is not None  # a file of zeros passes for an empty archive
    except tarfile.TarError:
        return False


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

    def view_of(self, storages: Callable[[str], Tensor]) -> Tensor:
        storage, offset, shape, strides = self.layout
        return storages(storage.key).as_strided(shape, strides, storage.offset + offset)  # checks the bounds


class _Placeholder(dict[object, object]):
    """Takes whatever a pickle does to an object, and keeps only the items of one that was a dictionary."""

    name: ClassVar[str] = "object"
    is_module = False

    def __init__(self, *arguments: object, **keywords: object) -> None: ...

    def __hash__(self) -> int:  # type: ignore[override]  # it may be a key, as an enum's member is
        return id(self)

    def __call__(self, *arguments: object) -> _Placeholder:
        return _Placeholder()

    def __setstate__(self, state: object) -> None:
        self.is_module = isinstance(state, dict) and "_parameters" in state

    def append(self, item: object) -> None: ...

    extend = add = append


class _Unpickler(pickle.Unpickler):
    """Imports nothing: each name that a pickle uses leads to a stand-in that only holds data."""

    def __init__(self, file: IO[bytes], dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="latin-1")  # Python 2's strings may hold any bytes
        self._dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return _StoredTensor
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch._tensor", "_rebuild_from_type_v2":  # a tensor with a class of its own
                return lambda rebuild, _kind, arguments, _state: rebuild(*arguments)
            case "torch.nn.parameter", "Parameter":
                return _StoredTensor
            case "torch" | "torch.cuda", _ if name.endswith("Tensor") and name[:-6] in _DTYPES:
                return _StoredTensor
            case "torch" | "torch.cuda", _ if name.endswith("Storage") and name[:-7] in _DTYPES:
                return _DTYPES[name[:-7]]
        return type("Placeholder", (_Placeholder,), {"name": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # the old format puts a layer's class beside its source code
            return pid[1]
        _, dtype, key, _, _, *view = pid  # only the old format has a view, which may be None
        self._dtypes[key] = dtype if isinstance(dtype, torch.dtype) else torch.uint8
        return _Storage(key, view[0][1] if any(view) else 0)
