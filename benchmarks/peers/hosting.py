"""Installing, starting and calling the peers."""

import http.client
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnxruntime
import tritonclient.grpc as triton

from benchmarks.common import TOOLS
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL
from tests.servers import free_ports

# Triton's Python backend needs a Python with a shared library of the very version that it was built for.
PEERS = {
    "triton": ("/usr/bin/python3", ["nvidia-pytriton==0.7.0"]),
    "mosec": (sys.executable, ["mosec==0.9.8"]),
    "litserve": (sys.executable, ["litserve==0.2.19", "python-multipart"]),
}
START_SECONDS = 120


def environment_of(peer):
    folder, (python, packages) = TOOLS / "peers" / peer, PEERS[peer]
    if not (folder / "installed").exists():
        subprocess.run([python, "-m", "venv", folder], check=True)
        shared = [f"onnxruntime=={onnxruntime.__version__}", f"pillow=={version('pillow')}"]
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages, *shared], check=True)
        (folder / "installed").touch()
    return folder


def model_settings(registry, model, tta):
    """What servers/usual.py needs to run a version's own graph, with its preprocessing."""
    version = registry.resolve(model)
    return {
        "GRAPH": registry.file(version, CONVOLUTIONAL if tta == "multi-scale" else CLASSIFIER),
        "TTA": tta,
        "RESIZE": version.manifest.preprocessing.resize,
        "FILTER": version.manifest.preprocessing.interpolation.upper(),
        "SCALES": json.dumps(version.manifest.scales),
    }


@contextmanager
def running(peer, model, sample, instances, max_batch):
    """Gives its process and a `connect` for the load generator, once the peer has answered for `sample`."""
    (port,), folder = free_ports(1), environment_of(peer)
    settings = model | {"PORT": port, "INSTANCES": instances, "MAX_BATCH": max_batch}
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    environment["PATH"] = f"{folder / 'bin'}:{environment['PATH']}"
    command = [folder / "bin/python", Path(__file__).parent / "servers" / f"serve_{peer}.py"]
    connect = (
        partial(_triton_caller, port) if peer == "triton" else partial(_http_caller, port, peer == "litserve")
    )
    with tempfile.TemporaryDirectory() as home, Path(home, "log").open("w+") as log:
        process = subprocess.Popen(
            command,
            cwd=home,
            env=environment | {"PYTRITON_HOME": home},
            stdout=log,
            stderr=log,
            process_group=0,
        )
        try:
            if not _answers(connect, sample, process):
                raise RuntimeError(f"{peer} didn't start:\n{Path(log.name).read_text()[-3000:]}")
            yield process, connect
        finally:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _answers(connect, sample, process):
    give_up = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < give_up:
        time.sleep(0.5)
        with suppress(OSError, AssertionError, triton.InferenceServerException), connect() as call:
            call(sample)
            time.sleep(2)  # for its other instances
            return True
    return False


@contextmanager
def _http_caller(port, as_form):
    def call(image):
        headers = {}
        if as_form:
            part = b'--cut-here\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
            image = part + image + b"\r\n--cut-here--\r\n"
            headers = {"Content-Type": "multipart/form-data; boundary=cut-here"}
        connection.request("POST", "/inference", image, headers)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return json.load(response)[0]

    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        yield call


@contextmanager
def _triton_caller(port):
    def call(image):
        tensor = triton.InferInput("image", [1, 1], "BYTES").set_data_from_numpy(np.array([[image]], object))
        return int(client.infer("model", [tensor]).as_numpy("top")[0, 0])

    with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        yield call
