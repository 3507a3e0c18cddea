"""A worker that hangs is replaced, and one that is only slow is not."""

import os

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from cnnreg import Client
from tests.serving import Server
from tests.support import encode, picture

PHOTO = encode(picture())
# Makes ONNX Runtime's next call of one method misbehave, once a file of that method's name says how.
SITECUSTOMIZE = """
import ctypes, hashlib, pathlib, sys, time

def block():
    time.sleep(3600)

def hold_the_lock():
    ctypes.PyDLL(None).sleep(3600)

def compute():
    end = time.monotonic() + 7
    while time.monotonic() < end:
        hashlib.sha256(bytes(2**20))

def compute_with_the_lock():
    sys.setswitchinterval(3600)
    end = time.monotonic() + 7
    while time.monotonic() < end:
        pass
    sys.setswitchinterval(0.005)

def rig(session, name):
    real, order = getattr(session, name), pathlib.Path(__file__).with_name(name)
    def method(*arguments, **options):
        if order.exists():
            fault = order.read_text()
            order.unlink()
            globals()[fault]()
        return real(*arguments, **options)
    setattr(session, name, method)

if "worker" in sys.orig_argv[-2]:
    import cnnreg, onnxruntime
    rig(onnxruntime.InferenceSession, "run")
    rig(onnxruntime.InferenceSession, "__init__")
"""


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": path, "CNNREG_HANG_TIMEOUT": "3", "ORT_DISABLE_TELEMETRY": "1"}
    with Server(models, env=os.environ | environment) as server:
        server.faults = folder
        yield server


@pytest.mark.parametrize("fault", ["stop", "hold_the_lock", "block"])
def test_a_worker_that_hangs_turns_health_off_and_is_replaced(server, channel, fault):
    with Client(server.address, timeout=60) as client:
        expected, (worker,) = client.classify("tiny", PHOTO), server.children("worker")
        states = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=120)
        if fault == "stop":
            worker.suspend()
        else:
            (server.faults / "run").write_text(fault)
        assert client.classify("tiny", PHOTO) == expected
    serving = [next(states).status == health_pb2.HealthCheckResponse.SERVING for _ in range(3)]
    assert serving == [True, False, True]
    assert not worker.is_running()


@pytest.mark.parametrize(
    ("model", "method", "work"), [("tiny", "run", "compute"), ("tiny:1", "__init__", "compute_with_the_lock")]
)
def test_a_long_batch_or_a_slow_load_is_no_hang(server, client, model, method, work):
    client.classify("tiny", PHOTO)
    workers = server.children("worker")
    (server.faults / method).write_text(work)
    assert client.classify(model, PHOTO)[0].top
    assert not (server.faults / method).exists()
    assert server.children("worker") == workers
