"""Parts that the kinds of stand-in share."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np

from cnnreg.errors import InputError
from cnnreg.images import probe, read_image


def replace_decoder(decode):
    """`decode` takes a file, and gives an object with a CUDA array interface, or None."""

    def open_decoder(_index, _threads, _backends, _options):
        return SimpleNamespace(decode=lambda files, **_: list(map(decode, files)))

    sys.modules["nvidia.nvimgcodec"] = SimpleNamespace(
        Decoder=open_decoder,
        DecodeParams=dict,
        Backend=str,
        BackendKind=SimpleNamespace(HYBRID_CPU_GPU="hybrid"),
    )


def skip_decoding():
    """Each file is read once, and known by its length and its last bytes from then on."""
    known = {}

    def decode(file):
        if (key := (len(file), file[-37], file[-38])) not in known:
            width, height = (header := probe(bytes(file))).stored_size
            try:
                read_image(header, 1)
            except InputError:
                return None
            known[key] = {"shape": (height, width, 3), "data": (2**40, True), "strides": None}
        return SimpleNamespace(__cuda_array_interface__=known[key])

    replace_decoder(decode)


class Binding:
    def __init__(self):
        self.names, self.results = [], []

    def bind_input(self, name, _kind, _index, dtype, shape, address):
        content = (ctypes.c_byte * (np.dtype(dtype).itemsize * int(np.prod(shape)))).from_address(address)
        self.inputs = {name: np.frombuffer(content, dtype).reshape(shape)}

    def bind_output(self, name, *_):
        self.names.append(name)

    def copy_outputs_to_cpu(self):
        return self.results

    def get_outputs(self):
        return [
            SimpleNamespace(data_ptr=lambda v=v: v.ctypes.data, shape=lambda v=v: v.shape)
            for v in self.results
        ]


def replace_provider(run):
    """Sessions open on the CPU provider, and `run(session, outputs, inputs)` stands for a bound run."""
    import onnxruntime

    class Session(onnxruntime.InferenceSession):
        def __init__(self, graph, options, providers, **settings):
            super().__init__(graph, options, ["CPUExecutionProvider"], **settings)
            self.asked_for = providers[0][0]

        def get_providers(self):
            return [self.asked_for]

        def get_provider_graph_assignment_info(self):
            return []

        def io_binding(self):
            return Binding()

        def run_with_iobinding(self, binding, _options):
            binding.results = run(self, binding.names, binding.inputs)

    onnxruntime.InferenceSession = Session
    onnxruntime.preload_dlls = onnxruntime.create_and_register_allocator_v2 = lambda *_: None
