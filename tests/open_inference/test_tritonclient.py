"""What every version answers to, asked by Triton's own client."""

import queue
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tritonclient.grpc import model_config_pb2 as config_pb
from tritonclient.utils import InferenceServerException

from cnnreg import Client
from tests.open_inference.support import FILES, centre_crop, expected, feature_maps, images, output, tensor
from tests.support import LABELS

CROPS = np.stack([centre_crop(file) for file in FILES])


def probabilities(result):
    return result.as_numpy("probabilities")


def test_health_and_server_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    metadata = client.get_server_metadata()
    assert metadata.name == "cnnreg"
    assert "classification" in metadata.extensions


def test_readiness_of_models(client):
    ready = [("tiny", ""), ("tiny", "2"), ("tiny", "next"), ("tiny@next", ""), ("free", "")]
    absent = [("tiny", "3"), ("tiny", "old"), ("huge", ""), ("no such/name", "")]
    assert [client.is_model_ready(*model) for model in ready + absent] == [True] * 5 + [False] * 4


def test_metadata_and_config(client):
    metadata, config = client.get_model_metadata("tiny", "split"), client.get_model_config("tiny").config
    assert (metadata.name, metadata.versions) == ("tiny", ["1", "2"])
    assert [(each.name, each.datatype, each.shape) for each in [*metadata.inputs, *metadata.outputs]] == [
        ("image", "BYTES", [-1, 1]),
        ("pixels", "UINT8", [-1, 32, 32, 3]),
        ("probabilities", "FP32", [-1, 7]),
    ]
    assert config.max_batch_size == 1024
    assert [(each.name, each.data_type, each.dims) for each in [*config.input, *config.output]] == [
        ("image", config_pb.TYPE_STRING, [1]),
        ("pixels", config_pb.TYPE_UINT8, [32, 32, 3]),
        ("probabilities", config_pb.TYPE_FP32, [7]),
    ]
    assert all(each.optional for each in config.input)
    assert config.input[1].format == config_pb.ModelInput.FORMAT_NHWC


@pytest.mark.parametrize(("name", "version"), [("tiny/pixels", "2"), ("tiny@next/pixels", "")])
def test_the_steps_of_tritons_image_client(client, name, version):
    metadata = client.get_model_metadata(name, version)
    config = client.get_model_config(name, version).config
    (takes,), (gives,), (layout,) = metadata.inputs, metadata.outputs, config.input
    assert (takes.datatype, takes.shape, gives.datatype) == ("UINT8", [-1, 32, 32, 3], "FP32")
    assert (layout.format, config.max_batch_size) == (config_pb.ModelInput.FORMAT_NHWC, 1024)
    result = client.infer(name, [tensor(takes.name, CROPS[:1])], version, [output(gives.name, classes=1)])
    assert probabilities(result)[0, 0].decode().split(":")[2] == LABELS[expected(FILES[:1], 1).argmax()]


def test_ignoring_one_of_two_inputs_is_reported(client, triton_server):
    result = client.infer("tiny", [images(FILES[1:2]), tensor("pixels", CROPS[:1])])
    assert_allclose(probabilities(result), expected(FILES[:1]), atol=1e-5)
    warning = result.get_response().parameters["warning"].string_param
    assert "'image' was ignored" in warning
    assert len(triton_server.events(warning)) == 1


def test_repository(client):
    index = {(model.name, model.version, model.state) for model in client.get_model_repository_index().models}
    assert {("tiny", "1", "READY"), ("tiny", "2", "READY"), ("free", "1", "READY")} <= index
    client.load_model("tiny")
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*tiny"):
        client.load_model("huge")
    with pytest.raises(InferenceServerException, match="cnnreg import"):
        client.load_model("tiny", config='{"max_batch_size": 8}')


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_files_get_the_centre_crops_probabilities(client, shape):
    result = client.infer("tiny", [images(FILES, shape)], request_id="r1", priority=3, timeout=10**7)
    response = result.get_response()
    assert (response.id, response.model_name, response.model_version) == ("r1", "tiny", "1")
    assert response.parameters["tta"].string_param == "center"  # though the version's own is `adaptive`
    assert probabilities(result).dtype == np.float32
    assert_allclose(probabilities(result), expected(FILES), atol=1e-5)


def test_pixels(client):
    assert_allclose(
        probabilities(client.infer("tiny", [tensor("pixels", CROPS)])), expected(FILES), atol=1e-5
    )


@pytest.mark.parametrize(("name", "version"), [("tiny", "2"), ("tiny", "next"), ("tiny@next", "")])
def test_versions_and_aliases(client, name, version):
    result = client.infer(name, [images(FILES[:2])], version)
    assert (result.get_response().model_name, result.get_response().model_version) == ("tiny", "2")
    assert_allclose(probabilities(result), expected(FILES[:2], seed=1), atol=1e-5)


def test_an_ensemble_with_an_untrained_member(client):
    result = client.infer("tiny:2+random:1", [images(FILES)])
    response = result.get_response()
    assert (response.model_name, response.model_version) == ("tiny+random", "2+1")
    assert response.parameters["untrained"].bool_param
    assert_allclose(probabilities(result), (expected(FILES, 1) + expected(FILES, 2)) / 2, atol=1e-5)
    assert client.get_model_metadata("tiny:2+random:1").versions == ["2+1"]


@pytest.mark.parametrize(("tta", "scales"), [("ten-crop", ()), ("dense", (32, 48))])
def test_protocols_agree_with_our_own_service(client, triton_server, tta, scales):
    parameters = {"tta": tta, "scales": ",".join(map(str, scales))}
    (row,) = probabilities(client.infer("tiny", [images(FILES[:1])], parameters=parameters))
    with Client(triton_server.address) as ours:
        (record,) = ours.classify("tiny", FILES[:1], tta=tta, scales=scales, top=7)
    assert_allclose([row[each.index] for each in record.top], [each.probability for each in record.top], 1e-5)
    assert not np.allclose(row, expected(FILES[:1]), atol=1e-3)


@pytest.mark.parametrize("sent", [images(FILES), tensor("pixels", CROPS)])
def test_a_split_batch_names_each_images_version(client, sent):
    result = client.infer("tiny", [sent], "split")
    numbers = list(map(int, result.get_response().model_version.split(",")))
    assert set(numbers) == {1, 2}
    truth = [expected([file], seed=number - 1)[0] for file, number in zip(FILES, numbers, strict=True)]
    assert_allclose(probabilities(result), truth, atol=1e-5)


def test_a_canary_gets_the_same_files_by_either_protocol(client, triton_server):
    numbers = client.infer("tiny", [images(FILES)], "split").get_response().model_version.split(",")
    with Client(triton_server.address) as ours:
        assert [record.model for record in ours.classify("tiny@split", FILES)] == [
            f"tiny:{n}" for n in numbers
        ]


@pytest.mark.parametrize(("count", "classes"), [(2, 3), (48, 99)])
def test_classification(client, count, classes):
    files = (FILES * 2)[:count]
    table = probabilities(client.infer("tiny", [images(files)], outputs=[output(classes=classes)]))
    assert table.shape == (count, min(classes, 7))
    for row, truth in zip(table, expected(files), strict=True):
        scores, indices, labels = zip(*(cell.decode().split(":") for cell in row), strict=True)
        best = np.argsort(-truth)[:classes]
        assert (list(map(int, indices)), labels) == (best.tolist(), tuple(LABELS[index] for index in best))
        assert_allclose(list(map(float, scores)), truth[best], atol=1e-5)


def test_a_bad_image_fails_its_request_and_is_named(client):
    with pytest.raises(InferenceServerException, match=r"INVALID_ARG.*image 1: .*also failed: 3.*'error'"):
        client.infer("tiny", [images([FILES[0], b"text", FILES[1], FILES[2][:200]])])


def test_asking_for_errors_has_the_other_images_answered(client):
    sent = [images([FILES[0], b"", FILES[1]])]
    result = client.infer("tiny", sent, outputs=[output(), output("error")])
    assert [bool(message) for (message,) in result.as_numpy("error")] == [False, True, False]
    assert np.isnan(probabilities(result)[1]).all()
    assert_allclose(probabilities(result)[[0, 2]], expected(FILES[:2]), atol=1e-5)
    table = probabilities(client.infer("tiny", sent, outputs=[output("error"), output(classes=1)]))
    assert [bool(cell) for (cell,) in table] == [True, False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_name": "huge"}, "NOT_FOUND.*tiny"),
        ({"model_version": "9"}, "NOT_FOUND"),
        ({"model_version": "prod+random:1"}, "can't name a version"),
        ({"model_name": "tiny+random", "model_version": "1"}, "leave the model version empty"),
        ({"inputs": []}, "one input"),
        ({"inputs": [images(FILES[:1]), tensor("pixels", CROPS[:2])]}, "one input"),
        ({"inputs": [images(FILES[:4], (2, 2))]}, r"'image' as BYTES \[-1, 1\]"),
        ({"inputs": [images([b"x"] * 1025)]}, "1 to 1024 images"),
        ({"inputs": [tensor("input", CROPS)]}, "takes 'image' .* or 'pixels' .* not 'input'"),
        ({"inputs": [tensor("pixels", CROPS.astype(np.float32))]}, "as UINT8 .* not 'pixels' as FP32"),
        ({"inputs": [tensor("pixels", CROPS.transpose(0, 3, 1, 2))]}, r"\[-1, 32, 32, 3\], not"),
        ({"inputs": [tensor("pixels", CROPS[:, :30])]}, "crops of 32×32 pixels, not 32×30"),
        ({"inputs": [tensor("pixels", CROPS)], "parameters": {"tta": "ten-crop"}}, "send files"),
        ({"outputs": [output("logits")]}, "no output 'logits'.*probabilities"),
        ({"outputs": [output(classes=-1)]}, "positive"),
        ({"parameters": {"tta": "best"}}, "INVALID_ARGUMENT.*ten-crop"),
        ({"parameters": {"tta": "dense", "scales": "large"}}, "whole numbers"),
    ],
)
def test_refusals_name_the_way_out(client, change, message):
    with pytest.raises(InferenceServerException, match=message):
        client.infer(**{"model_name": "tiny", "inputs": [images(FILES[:1])], **change})


def test_a_stream_keeps_its_order_and_outlives_a_failure(client):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result))
    for number, file in enumerate(FILES):
        client.async_stream_infer("huge" if number == 5 else "tiny", [images([file])], request_id=str(number))
    client.stop_stream()
    for number, truth in enumerate(expected(FILES)):
        answer = answers.get_nowait()
        if number == 5:
            assert "huge" in answer.message()
        else:
            assert answer.get_response().id == str(number)
            assert_allclose(probabilities(answer), [truth], atol=1e-5)


@pytest.mark.parametrize("step", [1, -1])
def test_either_may_be_imported_first(triton_server, step):
    imports = ["import tritonclient.grpc", "import cnnreg.service.rpc.frontend"][::step]
    client = f"tritonclient.grpc.InferenceServerClient({triton_server.address!r})"
    ask = f"print({client}.get_server_metadata().name)"
    assert subprocess.check_output([sys.executable, "-c", ";".join([*imports, ask])], text=True) == "cnnreg\n"


@pytest.mark.parametrize("inputs", [images(FILES[:3]), tensor("pixels", CROPS[:3])], ids=["image", "pixels"])
def test_features_are_given_when_asked_for(client, inputs):
    result = client.infer("tiny", [inputs], outputs=[output("features"), output()])
    assert_allclose(result.as_numpy("features"), feature_maps(FILES[:3]).mean(axis=(2, 3)), atol=1e-5)
    assert_allclose(probabilities(result), expected(FILES[:3]), atol=1e-5)
    with pytest.raises(InferenceServerException, match="no classes to rank"):
        client.infer("tiny", [inputs], outputs=[output("features", classes=1)])


def test_a_bad_image_has_no_features_and_is_not_unfamiliar(client):
    outputs = [output(name) for name in ("features", "unfamiliar", "error")]
    result = client.infer("tiny", [images([FILES[0], b"text"])], outputs=outputs)
    assert np.isnan(result.as_numpy("features")).all(axis=1).tolist() == [False, True]
    assert result.as_numpy("unfamiliar").tolist() == [[False], [False]]
