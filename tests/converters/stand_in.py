"""Published weights that a test can download: a real web server, and the real hash check."""

import hashlib
import os
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import torch
import torchvision

from cnnreg.converters.published import PUBLISHED

# Python runs this at start-up, from PYTHONPATH. It changes one hash in the table, and no code.
SITECUSTOMIZE = """
from dataclasses import replace
from cnnreg.converters.published import PUBLISHED
PUBLISHED["alexnet"] = (replace(PUBLISHED["alexnet"][0], sha256={sha256!r}),)
"""


@contextmanager
def web_server(folder, handler=SimpleHTTPRequestHandler):
    """Serve a folder on loopback. Gives `.url`, and `.requests`, the paths that were asked for."""
    requests = []

    class Recording(handler):
        def log_request(self, *_):
            requests.append(self.path)

        def log_error(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Recording, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            server.shutdown()


def torchvision_model(name, **options):
    """In eval mode, with random weights under which every layer and every pixel matters."""
    torch.manual_seed(0)
    if name == "googlenet":
        options = {"init_weights": False, "transform_input": True, **options}
    model = torchvision.models.get_model(name.replace("-", "_"), **options).eval()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            torch.nn.init.kaiming_uniform_(layer.weight)
    return unsettle_batch_norms(model)


@torch.no_grad()
def unsettle_batch_norms(model):
    """Fresh ones do nothing, and so would hide a mistake in loading or folding them."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.mul_(torch.empty_like(layer.weight).uniform_(0.7, 1.1))
            layer.bias.normal_(0, 0.1)
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.7, 1.4)
    return model


@contextmanager
def published_alexnet(folder):
    """Let a plain `cnnreg export alexnet` download torchvision's AlexNet, with random weights, from loopback.

    Run the program, installed anywhere, with `.environment`; `.model` is what it should then match.
    """
    model = torchvision_model("alexnet")
    for part in "mirror", "site":
        (folder / part).mkdir(parents=True)
    path = folder / "mirror" / PUBLISHED["alexnet"][0].filename
    torch.save(model.state_dict(), path)
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    (folder / "site" / "sitecustomize.py").write_text(SITECUSTOMIZE.format(sha256=sha256[:8]))
    with web_server(folder / "mirror") as server:
        environment = os.environ | {
            "PYTHONPATH": str(folder / "site"),
            "CNNREG_MIRROR": server.url,
            "CNNREG_WEIGHTS_CACHE": str(folder / "cache"),
            "TORCH_HOME": str(folder / "torch"),
        }
        yield SimpleNamespace(model=model, environment=environment, requests=server.requests, sha256=sha256)
