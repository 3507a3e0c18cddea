import onnx
import pytest
import tritonclient.grpc as triton

from cnnreg.converters.importing import Conventions, import_graph
from cnnreg.registry import Registry, aliases
from tests.open_inference.support import FOREIGN, OWN_LABELS, register_squat
from tests.serving import Server
from tests.support import register_tiny


@pytest.fixture(scope="session")
def triton_registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("open-inference")
    registry = Registry(folder)
    for seed in (0, 1):
        register_tiny(registry, seed=seed, default_protocol="adaptive")
    register_tiny(registry, "random", seed=2, kind="untrained")
    aliases.move(registry, "tiny@prod", 1)
    aliases.move(registry, "tiny@next", 2)
    aliases.move(registry, "tiny@split", 1)
    aliases.move(registry, "tiny@split", 2, share=50)
    register_squat(registry)
    for name, model in FOREIGN.items():
        onnx.save(model, folder / "model.onnx")
        preset = None if name == "named-pixels" else "inception"
        conventions = Conventions(preset=preset, channels="rgb", crop=8)
        import_graph(registry, folder / "model.onnx", name, OWN_LABELS, conventions)
    return registry


@pytest.fixture(scope="session")
def triton_server(triton_registry):
    with Server(triton_registry, "--http", "127.0.0.1:0", "--metrics", "127.0.0.1:0") as server:
        yield server
        assert "traceback" not in server.log.lower()


@pytest.fixture
def client(triton_server):
    with triton.InferenceServerClient(triton_server.address) as client:
        yield client
