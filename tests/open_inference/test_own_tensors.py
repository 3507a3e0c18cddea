"""Imported models answer to their own tensors as ONNX's reference implementation computes them."""

import asyncio

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator
from tritonclient.grpc import model_config_pb2 as config_pb
from tritonclient.utils import InferenceServerException

from cnnreg.registry import aliases
from cnnreg.service.rpc.open_inference.answers import _ranked
from tests.open_inference.support import CAR, FILES, FOREIGN, OWN_LABELS, images, output, tensor
from tests.support import register_tiny


def noise(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).uniform(0, 255 if dtype == np.uint8 else 1, shape).astype(dtype)


def reference(model, values):
    evaluator = ReferenceEvaluator(FOREIGN[model])
    return dict(
        zip(evaluator.output_names, evaluator.run(None, {evaluator.input_names[0]: values}), strict=True)
    )


@pytest.mark.parametrize(
    ("model", "name", "values"),
    [
        ("free", "data", noise(37, 3, 8, 8)),
        ("fixed", "data", noise(1, 3, 8, 8)),
        ("any-size", "data", noise(3, 3, 11, 5)),
        ("mixing", "data", noise(5, 3, 8, 8)),
        ("named-image", "image", noise(2, 3, 8, 8, dtype=np.float16)),
        ("named-pixels", "pixels", noise(9, 8, 8, 3, dtype=np.uint8)),
    ],
)
def test_outputs_are_the_graphs_own(client, model, name, values):
    result, truths = client.infer(model, [tensor(name, values)]), reference(model, values)
    assert [each.name for each in result.get_response().outputs] == list(truths)
    assert result.get_response().model_version == "1"
    for name, truth in truths.items():
        assert_allclose(result.as_numpy(name), truth, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("model", FOREIGN)
def test_they_take_files_too(client, model):
    probabilities = client.infer(model, [images(FILES[:2])]).as_numpy("probabilities")
    assert_allclose(probabilities.sum(axis=1), [1, 1], rtol=1e-5)


def test_metadata_shows_only_their_own_tensors(client):
    metadata, config = client.get_model_metadata("free"), client.get_model_config("free").config
    assert [(each.name, each.datatype, each.shape) for each in [*metadata.inputs, *metadata.outputs]] == [
        ("data", "FP32", [-1, 3, 8, 8]),
        ("fc", "FP32", [-1, 3]),
        ("embedding", "FP32", [-1, 96]),
    ]
    (data,) = config.input
    assert (config.max_batch_size, data.dims, data.optional) == (1024, [3, 8, 8], False)
    assert data.format == config_pb.ModelInput.FORMAT_NCHW
    fixed = client.get_model_config("fixed").config
    assert (fixed.max_batch_size, fixed.input[0].dims, fixed.output[0].dims) == (0, [1, 3, 8, 8], [1, 3])


def test_classification_ranks_the_raw_scores_and_labels_only_the_classes(client):
    values = noise(2, 3, 8, 8)
    result = client.infer("free", [tensor("data", values)], outputs=[output("fc", 3), output("embedding", 1)])
    truth = reference("free", values)
    cells = [cell.decode().split(":", 2) for cell in result.as_numpy("fc")[1]]
    assert [(int(index), label) for _, index, label in cells] == [
        (index, OWN_LABELS[index]) for index in np.argsort(-truth["fc"][1])
    ]
    assert CAR in [label for *_, label in cells]
    assert float(cells[0][0]) == pytest.approx(truth["fc"][1].max(), abs=1e-5)
    _, index = result.as_numpy("embedding")[0, 0].split(b":")
    assert int(index) == truth["embedding"][0].argmax()


def test_classification_names_each_class_once_where_scores_are_infinitely_low():
    masked = np.array([[-np.inf, 2, -np.inf]], np.float32)
    assert asyncio.run(_ranked(masked, 3, ())).tolist() == [["2.000000:1", "-inf:0", "-inf:2"]]


def test_a_model_without_batching_has_no_batch_axis_to_report(client):
    values = noise(1, 3, 8, 8)
    assert client.infer("fixed", [tensor("data", values)], outputs=[output("fc", 2)]).as_numpy(
        "fc"
    ).shape == (2,)
    bare = client.infer("fixed", [tensor("data", values[0])]).as_numpy("fc")
    assert_allclose(bare, reference("fixed", values)["fc"][0], atol=1e-5, strict=True)


@pytest.mark.parametrize(("model", "shared"), [("free", True), ("mixing", False)])
def test_callers_share_batches_only_where_that_changes_no_answer(client, triton_server, model, shared):
    def totals():
        labels = {"stage": "network", "model": f"{model}:1"}
        return np.array(
            [triton_server.metric(f"cnnreg_batch_size_{part}", **labels) for part in ("sum", "count")]
        )

    client.load_model(model)
    before, answers = totals(), []
    sent = [noise(32, 3, 8, 8, seed=seed) * (1 + seed) for seed in range(8)]
    client.start_stream(lambda result, error: answers.append(error or result.as_numpy("fc")))
    for values in sent:
        client.async_stream_infer(model, [tensor("data", values)])
    client.stop_stream()
    assert_allclose(answers, [reference(model, values)["fc"] for values in sent], atol=1e-4)
    pieces, batches = totals() - before
    assert (pieces == 8 * 32 and batches < pieces) if shared else (pieces == batches == 8)


@pytest.mark.parametrize(
    ("model", "name", "values", "message"),
    [
        ("free", "input", noise(1, 3, 8, 8), r"takes 'data' as FP32 \[-1, 3, 8, 8\], not 'input'"),
        ("free", "data", noise(1, 3, 8, 8, dtype=np.float64), "not 'data' as FP64"),
        ("free", "data", noise(1, 8, 8, 3), r"not 'data' as FP32 \[1, 8, 8, 3\]"),
        ("free", "data", noise(192), r"not 'data' as FP32 \[192\]"),
        ("free", "data", noise(1025, 3, 8, 8), "1 to 1024 images"),
        ("fixed", "data", noise(2, 3, 8, 8), r"\[1, 3, 8, 8\], not"),
        ("any-size", "data", noise(1, 3, 2, 2), r"can't run on \[1, 3, 2, 2\]"),
        ("any-size", "data", (1, 3, 2049, 2048), "at most 4,194,304 pixels"),
        ("any-size", "data", (1, 3, 1200, 1200), "outputs would pass 256 MiB"),
        ("free+fixed", "data", noise(1, 3, 8, 8), "takes 'image'"),
    ],
)
def test_refusals(client, model, name, values, message):
    values = np.zeros(values, np.float32) if isinstance(values, tuple) else values
    with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
        client.infer(model, [tensor(name, values)])


def test_scores_that_are_not_finite_are_an_error_unless_the_input_is_wild(client):
    values = noise(2, 3, 8, 8)
    values[1] = 0
    with pytest.raises(InferenceServerException, match=r"image 1: .* not finite"):
        client.infer("dividing", [tensor("data", values)])
    values[1] = 3e38
    assert np.isnan(client.infer("dividing", [tensor("data", values)]).as_numpy("fc")[1]).all()


def test_each_row_of_a_tensor_counts_as_an_image(client, triton_server):
    before = triton_server.metric("cnnreg_images_total")
    client.infer("dividing", [tensor("data", noise(5, 3, 8, 8))])
    assert triton_server.metric("cnnreg_images_total") - before == 5


def test_a_canary_without_these_tensors_leaves_them_to_the_stable_version(client, triton_registry):
    aliases.move(triton_registry, "mixing@prod", 1)
    register_tiny(triton_registry, "mixing", labels=OWN_LABELS)
    aliases.move(triton_registry, "mixing@trial", 1)
    aliases.move(triton_registry, "mixing@trial", 2, share=50)

    def outcome(seed):
        result = client.infer("mixing", [tensor("data", noise(1, 3, 8, 8, seed=seed))], "trial")
        return result.get_response().model_version

    assert set(map(outcome, range(16))) == {"1"}
