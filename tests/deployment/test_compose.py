import json
import ssl
import subprocess
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import tritonclient.grpc as triton

from cnnreg import Client
from cnnreg.errors import AccessError
from tests.deployment.stack import Stack, services
from tests.open_inference.support import images
from tests.servers import program
from tests.serving import eventually
from tests.support import CNNREG, encode, picture

pytestmark = pytest.mark.integration

FILE = encode(picture())
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def stack():
    # Not under pytest's folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="cnnreg-stack-") as folder:
        Path(folder).chmod(0o755)
        stack = Stack(Path(folder), CNNREG_EXPORT="lenet5 --untrained")
        try:
            stack.up()
            yield stack
        finally:
            stack.down()


def secret(stack, name):
    return (stack.volume("service-secrets") / name).read_text().strip()


def connect(stack, token):
    certificate = stack.volume("service-secrets") / "cert.pem"
    return Client(f"localhost:{stack.ports[50051]}", ca=certificate, token=token)


def classify(stack):
    with connect(stack, secret(stack, "token")) as client:
        (record,) = client.classify("lenet5:1", [FILE])
    assert record.error is None
    return record


@pytest.mark.parametrize(("options", "server"), [((), "service"), (("--profile", "gpu"), "service-gpu")])
def test_each_profile_has_one_guarded_server(tmp_path, options, server):
    found = services(tmp_path, *options)
    assert found.keys() == {"secrets", "database", "s3", "export", "prometheus", server}
    assert {port["host_ip"] for service in found.values() for port in service.get("ports", ())} == {
        "127.0.0.1"
    }
    assert "insecure" not in json.dumps(found).lower()
    assert ("nvidia" in json.dumps(found[server].get("deploy"))) == (server == "service-gpu")
    assert "service" in found[server]["networks"]["default"]["aliases"]  # where Prometheus looks


def test_the_exported_model_is_served_by_both_protocols(stack):
    assert stack.output["export"] == "lenet5:1\n"
    best = classify(stack).top[0]
    address, certificate = f"127.0.0.1:{stack.ports[50051]}", stack.volume("service-secrets") / "cert.pem"
    with triton.InferenceServerClient(address, ssl=True, root_certificates=certificate) as client:
        headers = {"authorization": f"Bearer {secret(stack, 'token')}"}
        (row,) = client.infer("lenet5", [images([FILE])], "1", headers=headers).as_numpy("probabilities")
    assert row[best.index] == pytest.approx(best.probability)
    command = [program("grpcurl"), "-cacert", certificate, "-H", "authorization: " + headers["authorization"]]
    assert "cnnreg.v1.Classifier" in subprocess.check_output([*command, address, "list"], text=True)
    command = [
        program("perf_analyzer"),
        "-i",
        "grpc",
        "-u",
        address,
        "-m",
        "lenet5:1",
        "--request-count",
        "2",
    ]
    tls = ["--ssl-grpc-use-ssl", "--ssl-grpc-root-certifications-file", certificate]
    subprocess.run([*command, *tls, "-H", "authorization:" + headers["authorization"]], check=True)


def test_http_answers_with_the_token_alone(stack):
    trusting = ssl.create_default_context(cafile=stack.volume("service-secrets") / "cert.pem")
    call = urllib.request.Request(f"https://localhost:{stack.ports[8000]}/v1/models/lenet5:1/classify", FILE)
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(call, context=trusting)
    call.add_header("Authorization", f"Bearer {secret(stack, 'token')}")
    (record,) = json.load(urllib.request.urlopen(call, context=trusting))["results"]
    assert record["top"][0]["index"] == classify(stack).top[0].index


def test_nothing_answers_without_credentials(stack):
    with connect(stack, None) as client, pytest.raises(AccessError):
        client.classify("lenet5:1", [FILE])
    with pytest.raises(urllib.error.HTTPError, match="403"):
        _DIRECT.open(f"http://127.0.0.1:{stack.ports[8333]}/cnnreg/")

    def list_s3_services(*options, seconds="2"):
        command = [
            program("grpcurl"),
            "-connect-timeout",
            seconds,
            *options,
            f"127.0.0.1:{stack.ports[18333]}",
        ]
        return subprocess.run([*command, "list"], capture_output=True).stdout

    keys = stack.volume("s3-secrets")
    trusting = ["-cacert", keys / "cert.pem", "-servername", "s3"]
    assert list_s3_services(*trusting, "-cert", keys / "cert.pem", "-key", keys / "key.pem", seconds="60")
    assert not list_s3_services(*trusting)
    assert not list_s3_services("-plaintext")


def test_prometheus_sees_the_images(stack):
    classify(stack)
    query = f"http://127.0.0.1:{stack.ports[9090]}/api/v1/query?query=cnnreg_images_total"
    (series,) = eventually(lambda: json.load(_DIRECT.open(query))["data"]["result"])
    assert series["metric"]["model"] == "lenet5:1"


@pytest.mark.slow
def test_a_second_start_keeps_the_secrets_and_the_registry(stack):
    before = [classify(stack), secret(stack, "token"), secret(stack, "cert.pem")]
    stack.down()
    assert not any(map(stack.is_healthy, ["database", "s3", "service", "prometheus"]))
    stack.volume("cache").rename(stack.folder / "old-cache")
    stack.up()
    assert stack.output["export"] == "lenet5:1\n"
    assert [classify(stack), secret(stack, "token"), secret(stack, "cert.pem")] == before
    stack.run("service", *CNNREG, "verify")
