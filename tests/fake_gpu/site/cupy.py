"""What the back end uses of CuPy, in host memory."""

import ctypes
import functools
import importlib
import itertools
import os
from types import SimpleNamespace

import numpy as np
from numpy import abs, float16, float32, float64, floor, int32, sin, uint8  # noqa: F401

device = importlib.import_module(f"tests.fake_gpu.{os.environ['FAKE_GPU']}")
_handles = itertools.count(2**20, 64)


class _Array(np.ndarray):
    @property
    def data(self):
        return SimpleNamespace(ptr=self.__array_interface__["data"][0])

    @property
    def __cuda_array_interface__(self):
        return self.__array_interface__

    def get(self):
        return self.view(np.ndarray)


def zeros(shape, dtype):
    return (_zeros if device.COMPUTES else _shared_zeros)(shape, dtype)


def _zeros(shape, dtype):
    return np.zeros(shape, dtype).view(_Array)


_shared_zeros = functools.cache(_zeros)  # a GPU would fill them, not the host


def asarray(values):
    return values.copy().view(_Array)


def ndarray(length, dtype, address):
    span = {"data": (address, True), "shape": (length,), "typestr": np.dtype(dtype).str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=span))


class _Handle:
    """A device, a stream or an event."""

    mem_info = (80 * 2**30,) * 2

    def __init__(self, *_, **__):
        self.ptr = next(_handles)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def record(self, event):
        return event

    def synchronize(self):
        device.synchronize()


cuda = SimpleNamespace(
    Device=_Handle,
    Stream=_Handle,
    Event=_Handle,
    MemoryPool=lambda: SimpleNamespace(malloc=None, set_limit=lambda _: None),
    using_allocator=_Handle,
    UnownedMemory=lambda address, *_: address,
    MemoryPointer=lambda address, offset: address + offset,
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda _: {"name": os.environ["FAKE_GPU"].encode()},
        memcpyAsync=lambda target, source, count, *_: ctypes.memmove(target, source, count),
        memcpyDeviceToHost=2,
        deviceGetDefaultMemPool=lambda _: 0,
        memPoolSetAttribute=lambda *_: None,
        cudaMemPoolAttrReleaseThreshold=4,
    ),
)
