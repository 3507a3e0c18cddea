"""The REST form, asked by Triton's own HTTP client and by plain JSON."""

import base64
import json

import httpx
import numpy as np
import pytest
import tritonclient.http as triton
from numpy.testing import assert_allclose
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.open_inference import support
from tests.open_inference.support import FILES, centre_crop, expected
from tests.support import LABELS

IMAGES = np.array(FILES[:3], object)
CROPS = np.stack([centre_crop(file) for file in FILES[:3]])
INFER = "/v2/models/tiny/infer"


@pytest.fixture
def rest(triton_server):
    with triton.InferenceServerClient(triton_server.url.removeprefix("http://")) as client:
        yield client


@pytest.fixture
def http(triton_server):
    with httpx.Client(base_url=triton_server.url, timeout=120, verify=False) as client:
        yield client


def tensor(name, values, binary=True):
    made = triton.InferInput(name, list(values.shape), np_to_triton_dtype(values.dtype))
    return made.set_data_from_numpy(values, binary)


def test_health_metadata_and_repository(rest):
    assert rest.is_server_live()
    assert rest.is_server_ready()
    assert {"binary_tensor_data", "classification"} <= set(rest.get_server_metadata()["extensions"])
    assert [rest.is_model_ready("tiny", version) for version in ("", "next", "3")] == [True, True, False]
    metadata, config = rest.get_model_metadata("tiny/pixels", "split"), rest.get_model_config("tiny/pixels")
    assert metadata["versions"] == ["1", "2"]
    assert metadata["inputs"] == [{"name": "pixels", "datatype": "UINT8", "shape": [-1, 32, 32, 3]}]
    assert (config["max_batch_size"], config["input"][0]["format"]) == (1024, "FORMAT_NHWC")
    assert config["output"] == [{"name": "probabilities", "data_type": "TYPE_FP32", "dims": [7]}]
    assert "dynamic_batching" not in rest.get_model_config("fixed")
    assert ("tiny", "2") in [(each["name"], each["version"]) for each in rest.get_model_repository_index()]
    rest.load_model("tiny")
    with pytest.raises(InferenceServerException, match="cnnreg import"):
        rest.load_model("tiny", config="{}")
    with pytest.raises(InferenceServerException, match=r"404.*tiny"):
        rest.get_model_metadata("huge")


@pytest.mark.parametrize("binary_output", [True, False, None])
@pytest.mark.parametrize(
    ("name", "values", "binary"), [("image", IMAGES, True), ("pixels", CROPS, True), ("pixels", CROPS, False)]
)
def test_every_form_of_input_and_output(rest, name, values, binary, binary_output):
    outputs = None if binary_output is None else [triton.InferRequestedOutput("probabilities", binary_output)]
    result = rest.infer("tiny", [tensor(name, values, binary)], "next", outputs, request_id="r1")
    assert_allclose(result.as_numpy("probabilities"), expected(FILES[:3], 1), atol=1e-5)
    assert {"id": "r1", "model_name": "tiny", "model_version": "2"}.items() <= result.get_response().items()
    assert ("data" in result.get_output("probabilities")) == (binary_output is False)


def test_classification_parameters_errors_and_compression(rest):
    outputs = [
        triton.InferRequestedOutput("probabilities", class_count=2),
        triton.InferRequestedOutput("error", binary_data=False),
    ]
    inputs = [tensor("image", np.array([FILES[0], b"text"], object))]
    options = {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"}
    result = rest.infer("tiny", inputs, outputs=outputs, parameters={"tta": "center"}, **options)
    assert result.as_numpy("probabilities")[0, 0].endswith(LABELS[expected(FILES[:1]).argmax()].encode())
    assert [bool(error) for (error,) in result.as_numpy("error")] == [False, True]
    assert result.get_response()["parameters"] == {"tta": "center"}


def test_an_imported_graph_answers_as_it_does_over_grpc(rest, client):
    values = np.random.default_rng(0).normal(size=(2, 3, 8, 8)).astype(np.float32)
    over_grpc = client.infer("free", [support.tensor("data", values)])
    for binary in (True, False):
        result = rest.infer("free", [tensor("data", values, binary)])
        for name in ("fc", "embedding"):
            assert_allclose(result.as_numpy(name), over_grpc.as_numpy(name), atol=1e-5)


def one_input(datatype="BYTES", shape=(1,), name="image", **fields):
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape, **fields}]}


def test_json_takes_files_in_base64_and_nested_pixels(http):
    for request in (
        one_input(data=[base64.encodebytes(FILES[0]).decode()]),
        one_input("UINT8", CROPS[:1].shape, "pixels", data=CROPS[:1].tolist()),
    ):
        (output,) = http.post(INFER, json=request).json()["outputs"]
        assert_allclose(output["data"], expected(FILES[:1])[0], atol=1e-5)


@pytest.mark.parametrize(
    ("request_", "raw", "message"),
    [
        ([], b"", "Expected `object`"),
        ({"inputs": []}, b"", "one input"),
        (one_input(), b"", "needs data"),
        (one_input(data=["cat.jpg"]), b"", "base64"),
        (one_input(data=[1]), b"", "doesn't suit"),
        (one_input(shape=[2**70], data=[""]), b"", "doesn't suit"),
        (one_input("UINT8", data=[-1]), b"", "doesn't suit"),
        (one_input("UINT8", data=[256]), b"", "above 255"),
        (one_input("FP32", data=[[1], 2]), b"", "doesn't suit"),
        (one_input("FP16", data=[1]), b"", "binary tensor"),
        (one_input("INT8", data=[1]), b"", "one of BYTES"),
        (one_input(parameters={"binary_data_size": 9}), b"abc", "binary_data_size"),
        (one_input(parameters={"binary_data_size": 1}), b"abc", "2 bytes"),
    ],
)
def test_malformed_requests(http, request_, raw, message):
    text = json.dumps(request_).encode()
    response = http.post(
        INFER, content=text + raw, headers={"inference-header-content-length": str(len(text))}
    )
    assert response.status_code == 400
    assert message in response.json()["error"]


def test_json_that_is_too_long_deep_or_not_text(http):
    assert http.post(INFER, content=b" " * (17 * 2**20)).status_code == 413
    for body in (b'{"inputs": [{"data": ' + b"[" * 10**6, b'{"id": "\xff"}', FILES[0]):
        assert http.post(INFER, content=body).status_code == 400
    assert (
        http.post(INFER, content=b"{}", headers={"inference-header-content-length": "3"}).status_code == 400
    )


def test_a_backbone_that_is_not_square_gives_features_and_flags_unfamiliar_images(rest):
    metadata = rest.get_model_metadata("squat/pixels")
    assert [each["shape"] for each in metadata["inputs"]] == [[-1, 4, 8, 3]]
    assert [each["name"] for each in metadata["outputs"]] == ["features"]
    assert rest.is_model_ready("squat")
    colours = np.array([(50, 1, 2), (200, 3, 4)], np.uint8)
    inputs = [tensor("pixels", np.tile(colours[:, None, None], (1, 4, 8, 1)))]
    assert_allclose(rest.infer("squat", inputs).as_numpy("features"), colours)
    result = rest.infer("squat", inputs, outputs=[triton.InferRequestedOutput("unfamiliar")])
    assert result.as_numpy("unfamiliar").tolist() == [[False], [True]]
