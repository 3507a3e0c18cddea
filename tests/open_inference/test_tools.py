"""The commands of docs/triton.md."""

import base64
import csv
import json
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.open_inference.support import FILES, expected
from tests.servers import program

pytestmark = pytest.mark.integration

ENCODED = base64.b64encode(FILES[0]).decode()


def grpcurl(server, *arguments, request=None):
    data = ["-d", json.dumps(request)] if request else []
    return subprocess.check_output(
        [program("grpcurl"), "-plaintext", *data, server.address, *arguments], text=True
    )


def test_grpcurl_finds_and_describes_every_service(triton_server):
    services = grpcurl(triton_server, "list").split()
    assert {"cnnreg.v1.Classifier", "inference.GRPCInferenceService", "grpc.health.v1.Health"} <= set(
        services
    )
    assert grpcurl(triton_server, "describe").count("is a service") == len(services)
    health = grpcurl(triton_server, "grpc.health.v1.Health/Check", request={"service": services[-1]})
    assert json.loads(health) == {"status": "SERVING"}


def test_grpcurl_classifies_by_both_protocols(triton_server):
    (truth,) = expected(FILES[:1])
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [ENCODED]}}
    request = {"model_name": "tiny", "inputs": [tensor]}
    response = json.loads(
        grpcurl(triton_server, "inference.GRPCInferenceService/ModelInfer", request=request)
    )
    assert_allclose(
        np.frombuffer(base64.b64decode(response["raw_output_contents"][0]), "<f4"), truth, atol=1e-5
    )
    request = {"model": "tiny", "tta": "center", "images": [ENCODED]}
    (result,) = json.loads(grpcurl(triton_server, "cnnreg.v1.Classifier/Classify", request=request))[
        "results"
    ]
    assert result["top"][0]["probability"] == pytest.approx(truth.max(), abs=1e-5)


@pytest.mark.parametrize(
    ("version", "options"),
    [
        ("tiny:1", "-m tiny --input-data images.json -b 4 --request-parameter tta:ten-crop:string"),
        ("tiny:2", "-m tiny -x next --input-data images.json --async --streaming"),
        ("tiny:2", "-m tiny@next"),
        ("free:1", "-m free -b 2"),
        ("fixed:1", "-m fixed"),
        ("tiny:2", "-i http -m tiny -x next --input-data images.json -b 4 --async"),
        ("tiny:1", "-i http -m tiny"),
        ("free:1", "-i http -m free --input-tensor-format json --output-tensor-format json"),
    ],
)
def test_perf_analyzer(triton_server, tmp_path, version, options):
    element = base64.b64encode(len(FILES[0]).to_bytes(4, "little") + FILES[0]).decode()
    (tmp_path / "images.json").write_text(json.dumps({"data": [{"image": {"b64": element}}]}))
    before = triton_server.metric("cnnreg_images_total", model=version)
    http = triton_server.url.removeprefix("http://")
    address = f"-u {http}" if "-i http" in options else f"-i grpc -u {triton_server.address}"
    common = f"{address} --concurrency-range 2 --request-count 20 -f report.csv"
    subprocess.run([program("perf_analyzer"), *common.split(), *options.split()], cwd=tmp_path, check=True)
    (report,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(report["Inferences/Second"]) > 0
    assert triton_server.metric("cnnreg_images_total", model=version) - before >= 20
