"""The Kubernetes example, against the API's schema and against a real server."""

import re
import ssl
import urllib.request

import kubernetes_validate
import yaml

from cnnreg import Registry
from tests.serving import Server, make_keys
from tests.support import ROOT, register_tiny

RESOURCES = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yml").read_text()))


def test_it_fits_the_schema():
    for resource in RESOURCES:
        kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), strict=True)


def test_its_command_starts_a_server_that_passes_its_probes(tmp_path):
    (container,) = RESOURCES[0]["spec"]["template"]["spec"]["containers"]
    register_tiny(Registry(tmp_path / "registry"), "resnet50")
    make_keys(tmp_path)
    here = {"cert.pem": "server.pem", "key.pem": "server.key", "/secrets/service": tmp_path, "cuda": "cpu"}
    words = re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", "\n".join(container["args"][1:]))
    for theirs, ours in here.items():
        words = words.replace(theirs, str(ours))
    trusting = ssl.create_default_context(cafile=tmp_path / "server.pem")
    with Server(tmp_path / "registry", *words.splitlines()) as server:
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            call = container[probe]["httpGet"]
            assert server.url.startswith(call["scheme"].lower() + "://")
            assert urllib.request.urlopen(server.url + call["path"], context=trusting).status == 200
