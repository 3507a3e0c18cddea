"""Stand-ins for NVIDIA's libraries, under which our real CUDA back end runs without a GPU.

A process gets one through `environment`, and then takes `--device cuda:0`. The kinds are modules here:

- `emulated` computes on the CPU: our kernel as Python, nvImageCodec's CPU decoder, the half-precision graph.
- `instant` takes no time and computes nothing, which leaves only the host's work.
- `null` is ONNX Runtime's real CUDA provider, which places nodes, plans and allocates, over an empty CUDA.
"""

import os
from pathlib import Path

HERE = Path(__file__).parent


def environment(kind, **others):
    path = os.pathsep.join([str(HERE / "site"), str(HERE.parent.parent)])
    return os.environ | {"PYTHONPATH": path, "FAKE_GPU": kind} | others
