"""Features, sigmoids and the fully-convolutional form of imported graphs, against torch."""

import numpy as np
import onnx
import pytest
import torch
from scipy.special import expit, softmax
from torch.nn import functional

from cnnreg import Classifier
from cnnreg.errors import InputError, UsageError
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, Grid
from tests.converters.oracles import assert_close, open_graph, pixels
from tests.importing.graphs import LINEAR, POOLED, W, network
from tests.support import LABELS, run_half_precision


def maps_of(images):
    return functional.conv2d(
        torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1, W["filters"], stride=4
    ).relu()


def linear(features):
    return features, features @ W["head"].T


# Each head's graph, and its features and logits from pooled maps whose channels are last.
HEADS = {
    "torch's": (LINEAR, linear),
    "the batch size from the input": (
        """pooled = ReduceMean<axes = [-1, -2]>(maps)  count = Shape<end = 1>(x)
        width = Constant<value_ints = [8]>()  to = Concat<axis = 0>(count, width)
        flat = Reshape(pooled, to)  y = Gemm<transB = 1>(flat, head)""",
        linear,
    ),
    "keras's": (
        """last = Transpose<perm = [0, 2, 3, 1]>(maps)  flat = ReduceMean<axes = [1, 2], keepdims = 0>(last)
        z = MatMul(flat, columns)  y = Softmax(z)""",
        lambda pooled: (pooled, (pooled @ W["columns"]).log_softmax(-1)),
    ),
    "caffe's": (
        "pooled = AveragePool<kernel_shape = [4, 4]>(maps)  z = Conv(pooled, kernel)  y = Flatten(z)",
        lambda pooled: (pooled, pooled @ W["kernel"].flatten(1).T),
    ),
    "with a hidden layer": (
        f"""{POOLED}  even = LayerNormalization(flat, gain)  h = MatMul(even, hidden)  r = Relu(h)
        y = Gemm<transB = 1>(r, head)""",
        lambda pooled: linear((functional.layer_norm(pooled, [8], W["gain"]) @ W["hidden"]).relu()),
    ),
}


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_gives_features_and_slides(registry, imported, kind):
    nodes, head = HEADS[kind]
    version = imported(network(nodes), preset="inception")
    crops, whole = pixels(16, 16, 3), pixels(26, 37, 2)
    fixed = open_graph(registry, version, CLASSIFIER)(crops)
    for name, expected in zip(("features", "logits"), head(maps_of(crops).mean((2, 3))), strict=True):
        assert_close(fixed[name], expected)

    onnx.checker.check_model(graph := registry.file(version, CONVOLUTIONAL), full_check=True)
    found = open_graph(registry, version, CONVOLUTIONAL)(whole)
    features, scores = head(functional.avg_pool2d(maps_of(whole), 4, 1).permute(0, 2, 3, 1))
    assert_close(found["score_map"], scores.permute(0, 3, 1, 2))
    assert_close(found["logits"], scores.mean((1, 2)))
    assert_close(found["features"], features.mean((1, 2)))
    np.testing.assert_allclose(run_half_precision(graph, whole)[0], found["score_map"], atol=0.1)
    assert version.manifest.score_grid == Grid(stride=4, centre=7.5)
    assert_close(found["class_maps"], head(maps_of(whole).permute(0, 2, 3, 1))[1].permute(0, 3, 1, 2))
    assert version.manifest.class_grid == Grid(stride=4, centre=1.5)


def test_a_network_that_pools_its_class_maps(registry, imported):
    nodes = "z = Conv(maps, kernel)  r = Relu(z)  pooled = GlobalAveragePool(r)  y = Flatten(pooled)"
    version, whole = imported(network(nodes), preset="inception"), pixels(20, 28)
    found = open_graph(registry, version, CONVOLUTIONAL)(whole)
    assert_close(found["class_maps"], functional.conv2d(maps_of(whole), W["kernel"]).relu())
    assert_close(found["features"], maps_of(whole).mean((2, 3)))


@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param(
            """to = Constant<value_ints = [-1, 8, 4, 4]>()  same = Reshape(maps, to)
            pooled = GlobalAveragePool(same)  flat = Flatten(pooled)  y = Gemm<transB = 1>(flat, head)""",
            id="a size built in",
        ),
        pytest.param(
            """mean = GlobalAveragePool(maps)  most = GlobalMaxPool(maps)  both = Add(mean, most)
            flat = Flatten(both)  y = Gemm<transB = 1>(flat, head)""",
            id="two poolings",
        ),
    ],
)
def test_a_network_that_cannot_slide_keeps_its_crops_and_features(registry, imported, nodes):
    version = imported(network(nodes), preset="inception")
    assert (CONVOLUTIONAL in version.manifest.files, version.manifest.scales) == (False, ())
    assert open_graph(registry, version, CLASSIFIER)(pixels(16, 16, 2))["features"].shape == (2, 8)


def test_a_graph_that_runs_image_by_image_has_features(registry, imported):
    nodes = (
        "pooled = GlobalAveragePool(maps)  flat = Flatten<axis = 0>(pooled)  y = Gemm<transB = 1>(flat, head)"
    )
    version, crops = imported(network(nodes, "1, 3, 16, 16"), preset="inception"), pixels(16, 16, 3)
    assert_close(open_graph(registry, version, CLASSIFIER)(crops)["features"], maps_of(crops).mean((2, 3)))


def probabilities(registry, version, image):
    with Classifier(str(version), registry=registry, device="cpu") as classifier:
        [record] = classifier.classify([image], top=7)
    return {each.label: each.probability for each in record.top}


@pytest.mark.parametrize(
    ("ending", "scores"),
    [
        ("y = Sigmoid(z)", None),
        ("p = Sigmoid(z)  y = Abs(p)", "probabilities"),
        ("y = Identity(z)", "logits"),
    ],
)
def test_one_output_is_two_classes(registry, imported, ending, scores):
    source = network(f"{POOLED}  z = Gemm<transB = 1>(flat, unit)  {ending}", classes=1)
    version, [image] = imported(source, ("cat", "dog"), preset="inception", scores=scores), pixels(16, 16)
    dog = expit(float(maps_of(image[None]).mean((2, 3)) @ W["unit"].T))
    assert probabilities(registry, version, image) == pytest.approx({"dog": dog, "cat": 1 - dog}, abs=1e-4)
    assert CONVOLUTIONAL in version.manifest.files


@pytest.mark.parametrize(
    ("ending", "activation", "function"),
    [("Sigmoid", None, expit), ("Identity", "sigmoid", expit), ("Identity", None, softmax)],
)
def test_independent_scores_stay_what_they_are(registry, imported, ending, activation, function):
    source = network(f"{POOLED}  z = Gemm<transB = 1>(flat, head)  y = {ending}(z)")
    version, [image] = imported(source, preset="inception", activation=activation), pixels(16, 16)
    expected = function(linear(maps_of(image[None]).mean((2, 3)))[1][0].numpy())
    assert probabilities(registry, version, image) == pytest.approx(
        dict(zip(LABELS, expected, strict=True)), abs=1e-4
    )


def test_activations_that_cannot_be_right(imported):
    with pytest.raises(UsageError, match="applies a softmax itself"):
        imported(network(HEADS["keras's"][0]), preset="inception", activation="sigmoid")
    source = network(f"{POOLED}  z = Gemm<transB = 1>(flat, unit)  y = Softmax(z)", classes=1)
    with pytest.raises(InputError, match="Softmax that isn't over two or more classes"):
        imported(source, ("cat", "dog"), preset="inception")


def test_an_input_that_is_not_square(registry, imported):
    version = imported(network(LINEAR, "n, 3, 24, 16"), preset="inception", fit="squash")
    assert version.manifest.preprocessing.resize_size == version.manifest.preprocessing.crop_size == (24, 16)
    crops = pixels(24, 16, 2)
    assert_close(
        open_graph(registry, version, CLASSIFIER)(crops)["logits"], linear(maps_of(crops).mean((2, 3)))[1]
    )
