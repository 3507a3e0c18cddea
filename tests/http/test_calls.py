"""The calls under /v1, against gRPC's answers."""

import gzip
import json
import re
import subprocess
import zlib

import jsonschema
import msgspec
import numpy as np
import pytest
from openapi_spec_validator import validate

from cnnreg import Client
from tests.http.support import CLASSIFY, PHOTO, answer, begin, form
from tests.support import ROOT, encode, picture

FILES = [PHOTO, b"not an image", encode(picture(90, 70, seed=1), "JPEG")]


@pytest.fixture(scope="module")
def grpc(server):
    with Client(server.address) as client:
        yield client


def plain(value):
    """As JSON would give it. The last bits of a number depend on which views happened to share a batch."""
    text = msgspec.json.encode(value, enc_hook=np.ndarray.tolist)
    return json.loads(text, parse_float=lambda number: pytest.approx(float(number), rel=1e-5, abs=1e-6))


def without_sources(records):
    return [{**record, "source": ""} for record in records]


@pytest.mark.parametrize(
    ("call", "model", "options"),
    [
        ("classify", "tiny", {}),
        ("classify", "tiny:3", {"tta": "ten-crop", "top": 2}),
        ("classify", "tiny:1+tiny:2", {"tta": "multi-scale", "scales": [32, 48]}),
        ("embed", "tiny", {"tta": "ten-crop"}),
        ("locate", "tiny", {"top": 2}),
    ],
)
def test_http_and_grpc_give_equal_records(http, grpc, call, model, options):
    path = f"/v1/models/{model}/{call}"
    for file in FILES:
        expected = without_sources(plain(getattr(grpc, call)(model, file, **options)))
        assert http.post(path, params=options, content=file).json() == {"results": expected}
    results = http.post(path, params=options, files=form(*FILES)).json()["results"]
    assert [(each["source"], bool(each["error"])) for each in results] == [
        ("0.png", False),
        ("1.png", True),
        ("2.png", False),
    ]


def test_the_other_calls_agree_with_grpc_too(http, grpc):
    assert http.get("/v1/models").json() == {"models": plain(grpc.models())}
    assert http.get("/v1/models/tiny:1").json() == plain(grpc.describe("tiny:1"))
    expected = plain(grpc.score_map("tiny", PHOTO, scale=40, top=2))
    labels = [grpc.describe("tiny").labels[at] for at in expected["classes"]]
    response = http.post("/v1/models/tiny/score-map?scale=40&top=2", content=PHOTO)
    assert response.json() == {"results": [{"source": "", "labels": labels, **expected}]}


def test_a_body_may_come_in_any_of_the_usual_ways(http, server):
    expected = plain(http.post(CLASSIFY, content=PHOTO).json())
    assert expected["results"][0]["top"]
    assert http.post(CLASSIFY, content=iter([PHOTO[:99], PHOTO[99:]])).json() == expected
    for encoding, compress in (("gzip", gzip.compress), ("deflate", zlib.compress)):
        body = compress(PHOTO + bytes(3_000_000))
        assert http.post(CLASSIFY, content=body, headers={"content-encoding": encoding}).json() == expected
    with begin(server, len(PHOTO), headers="Connection: Upgrade\r\nUpgrade: h2c\r\n") as connection:
        connection.sendall(PHOTO)
        assert answer(connection) == (200, expected)
    large = {"any name": ("é <b>.png", PHOTO + bytes(5_000_000))}
    assert http.post(CLASSIFY, files=large).json()["results"] == [
        expected["results"][0] | {"source": "é <b>.png"}
    ]


def multipart(boundary=""):
    return {"content-type": f"multipart/form-data{boundary}"}


CUT_FORM = b'--b\r\nContent-Disposition: form-data; name="a"; filename="a"\r\n\r\n' + PHOTO


@pytest.mark.parametrize(
    ("path", "request_", "status", "message"),
    [
        ("/v1/models/absent/classify", {}, 404, "absent"),
        ("/v1/models/bad name/classify", {}, 400, "NAME:NUMBER"),
        ("/v1/models/tiny/classify/", {}, 404, "/openapi.json"),
        ("/v1/models", {}, 405, "GET"),
        (f"{CLASSIFY}?tta=best", {}, 400, "ten-crop"),
        (f"{CLASSIFY}?top=0", {}, 400, "top=0"),
        (f"{CLASSIFY}?top=many", {}, 400, "top=many"),
        (f"{CLASSIFY}?top={10**30}", {}, 400, "top="),
        (f"{CLASSIFY}?timeout=nan", {}, 400, "timeout="),
        (f"{CLASSIFY}?scales=big", {}, 400, "224,256"),
        (f"{CLASSIFY}?url=cat.jpg", {}, 400, "no option 'url'"),
        (CLASSIFY, {"content": b""}, 400, "--data-binary"),
        (CLASSIFY, {"files": form(PHOTO), "data": {"tta": "dense"}}, 400, "'tta' is not a file"),
        (CLASSIFY, {"files": form(*[b"x"] * 1025)}, 400, "1024 images"),
        (CLASSIFY, {"content": PHOTO, "headers": multipart()}, 400, "no boundary"),
        (CLASSIFY, {"content": PHOTO, "headers": multipart("; boundary=b")}, 400, "multipart form"),
        (CLASSIFY, {"content": CUT_FORM, "headers": multipart("; boundary=b")}, 400, "ends early"),
        (CLASSIFY, {"content": PHOTO, "headers": {"content-encoding": "gzip"}}, 400, "not gzip"),
        (CLASSIFY, {"content": PHOTO, "headers": {"content-encoding": "br"}}, 400, "gzip or deflate"),
        ("/v1/models/tiny/score-map", {"files": form(PHOTO, PHOTO)}, 400, "one image"),
        ("/v1/models/fixed/score-map", {}, 400, "no score map"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_an_error_is_json_with_a_status_and_a_cause(http, path, request_, status, message):
    response = http.post(path, **request_ or {"content": PHOTO})
    assert response.status_code == status
    assert message in response.json()["error"]
    assert response.json()["kind"] == ("NotFoundError" if status == 404 else "UsageError")


def test_calls_are_counted_and_carry_their_request_id(http, server):
    before = server.metric("cnnreg_calls_total", method="Classify", status="OK")
    assert http.post(CLASSIFY, content=PHOTO, headers={"x-request-id": "a1"}).headers["x-request-id"] == "a1"
    assert server.metric("cnnreg_calls_total", method="Classify", status="OK") == before + 1
    failed = http.post("/v1/models/absent/classify", content=PHOTO).headers["x-request-id"]
    assert [each["status"] for each in server.events("call") if each["request_id"] == failed] == ["NOT_FOUND"]


def test_the_openapi_description_is_valid_and_fits_the_answers(http):
    description = http.get("/openapi.json").json()
    validate(description)
    for path, methods in description["paths"].items():
        if path.startswith("/v1"):
            ((method, operation),) = methods.items()
            for model, outcome in (("tiny", "200"), ("absent", "default" if "{" in path else "200")):
                response = http.request(method, path.format(reference=model), content=PHOTO)
                schema = operation["responses"][outcome]["content"]["application/json"]["schema"]
                assert response.is_success == (outcome == "200")
                jsonschema.validate(response.json(), schema | {"components": description["components"]})


@pytest.mark.parametrize("page", ["README.md", "docs/http.md"])
def test_the_documented_curl_lines_work_as_typed(server, tmp_path, page):
    for name in ("cat.jpg", "dog.png"):
        (tmp_path / name).write_bytes(PHOTO)
    lines = re.findall(r"^curl .*http://127.0.0.1:8000/v1/.*", (ROOT / page).read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        line = line.replace("http://127.0.0.1:8000", server.url).replace("resnet50", "tiny")
        printed = subprocess.run(line, shell=True, cwd=tmp_path, capture_output=True, check=True).stdout
        assert [each["error"] for each in msgspec.json.decode(printed)["results"]] in ([None], [None, None])
