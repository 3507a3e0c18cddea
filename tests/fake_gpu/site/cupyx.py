"""CuPy's JIT, for a kernel that runs as the Python that it is."""

import itertools
import threading
from types import SimpleNamespace

import cupy

_thread = threading.local()


def _rawkernel(kernel):
    def launch(blocks, threads, arguments):
        sides = [count * size for count, size in zip(blocks, (*threads, 1), strict=True)]
        for _thread.place in itertools.product(*map(range, sides)):
            kernel(*arguments)

    return launch if cupy.device.COMPUTES else lambda *_: None


jit = SimpleNamespace(
    rawkernel=lambda device: (lambda function: function) if device else _rawkernel,
    grid=lambda _: _thread.place,
)
