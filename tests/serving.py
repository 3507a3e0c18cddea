"""A real `cnnreg serve`, for tests and benchmarks."""

import json
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import psutil
from prometheus_client.parser import text_string_to_metric_families

from cnnreg import Registry
from cnnreg.protos import classifier_pb2_grpc
from tests.support import CNNREG, register_tiny

TOKEN = "correct-horse-battery-staple"


class Server:
    """Starts on a free loopback port, and returns once the server says that it is ready.

    With `--http 127.0.0.1:0`, `url` is where it serves HTTP.
    """

    def __init__(self, registry, *arguments, listen="127.0.0.1:0", device="cpu", program=CNNREG, **popen):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        options = ["--registry", registry, "--listen", listen, "--device", device, *arguments]
        self.process = subprocess.Popen(
            [*program, "serve", *map(str, options)],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            **popen,
        )
        self.greeting = self.process.stdout.readline()
        assert self.greeting, self.log
        self.address, *self._metrics = re.findall(r" on (\S+:\d+)", self.greeting)
        self.url = self.greeting.partition(" are at ")[2].strip()

    @property
    def log(self):
        return os.pread(self._log.fileno(), 2**26, 0).decode()

    def events(self, event):
        lines = [json.loads(line) for line in self.log.splitlines() if line.startswith("{")]
        return [line for line in lines if line["event"] == event]

    def metric_families(self):
        """Needs `--metrics 127.0.0.1:0`."""
        with urllib.request.urlopen(f"http://{self._metrics[0]}/metrics") as response:
            return list(text_string_to_metric_families(response.read().decode()))

    def metric(self, name, **labels):
        """The sum of the samples with these labels."""
        samples = [each for family in self.metric_families() for each in family.samples if each.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def children(self, role=""):
        """The processes whose role is `worker` or `frontend`, or all."""
        return [child for child in psutil.Process(self.process.pid).children() if role in child.cmdline()[-2]]

    def memory(self):
        """Resident bytes, of all its processes."""
        return sum(each.memory_info().rss for each in [psutil.Process(self.process.pid), *self.children()])

    def stop(self):
        self.process.terminate()
        self.process.stdout.close()
        return self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


@contextmanager
def serving(servicer, threads):
    """A test's own servicer on a loopback port, which becomes its `address`."""
    server = grpc.server(ThreadPoolExecutor(threads))
    classifier_pb2_grpc.add_ClassifierServicer_to_server(servicer, server)
    servicer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield servicer
    finally:
        server.stop(None).wait()


def tiny_models(folder):
    registry = Registry(folder)
    register_tiny(registry, seed=1)
    register_tiny(registry, seed=2)
    register_tiny(registry, seed=3, kind="untrained")
    register_tiny(registry, "fixed", convolutional=False)
    return registry


def make_keys(folder):
    """A self-signed certificate and its key, for each of three parties; and `TOKEN`, as Notepad saves it."""
    for party in ("server", "client", "stranger"):
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN={party} "
            f"-addext subjectAltName=IP:127.0.0.1 -keyout {party}.key -out {party}.pem"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    (folder / "token").write_text(f"\ufeff{TOKEN}\r\n")
    return folder


def eventually(condition, seconds=120):
    """Wait for something that must happen. The limit only keeps a failing test from hanging."""
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
    return result
