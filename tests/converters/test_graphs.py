import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from cnnreg.converters.catalogue import CATALOGUE
from cnnreg.converters.checks import Check
from cnnreg.converters.convert import load_network, register_network
from cnnreg.converters.graphs import fixed_graph
from cnnreg.converters.networks import build
from cnnreg.converters.networks.preprocessing import MeanImage, Whiten
from cnnreg.converters.weights import untrained_network
from cnnreg.errors import CnnregError, ConflictError, InputError
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, OFFSET, WEIGHTS, Grid
from tests.converters.oracles import (
    assert_close,
    body_and_head,
    images,
    manifest_for,
    open_graph,
    pixels,
    slide,
)
from tests.converters.stand_in import unsettle_batch_norms
from tests.converters.untrained import narrowed
from tests.support import register_tiny

pytestmark = pytest.mark.usefixtures("no_gradients")

QUICK = {
    *("lenet", "lenet5", "maxout-mnist", "nin", "nin-cifar", "googlenet-2014"),
    *("bn-inception", "resnet18", "resnet20-cifar", "plain20-cifar"),
}
NARROWED = "alexnet", "alexnet-2012", "overfeat-fast", "zfnet", "vgg11-lrn", "vgg16c", "vgg16", "vgg19-bn"
SLOW = pytest.mark.slow
VARIANTS = [
    *(pytest.param(name, {}, id=name, marks=[] if name in QUICK else SLOW) for name in CATALOGUE),
    *(pytest.param(name, {"narrow": True}, id=f"{name}-narrowed") for name in NARROWED),
    pytest.param("resnet20-cifar", {"options": {"shortcut": "C"}}, id="resnet20-cifar-C"),
    pytest.param(
        "resnet50", {"options": {"shortcut": "A", "stride-on": "1x1"}}, id="resnet50-A-1x1", marks=SLOW
    ),
]


def registered(registry, name, options=None, narrow=False):
    manifest = manifest_for(name, 125 if narrow else None, options)
    network = narrowed(name) if narrow else untrained_network(manifest)
    if name not in {"plain44-cifar", "plain56-cifar", "plain110-cifar"}:  # where the image would fade away
        unsettle_batch_norms(network)
    return network, register_network(registry, name, network, manifest)


def operators(registry, version, filename):
    model = onnx.load(registry.file(version, filename), format="protobuf")
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
def test_both_graphs_match_torch(registry, name, variant):
    network, version = registered(registry, name, **variant)
    crop = version.manifest.preprocessing.crop
    sample, larger = pixels(crop, crop, count=2), pixels(crop + crop // 5, crop + crop // 3 + 1)
    expected = network(images(sample))
    assert (expected[0] - expected[1]).abs().max() > 1e-3 * expected.abs().max(), "the image must matter"

    fixed = open_graph(registry, version, CLASSIFIER)(sample)
    assert_close(fixed["logits"], expected)

    sliding = open_graph(registry, version, CONVOLUTIONAL)
    at_crop, at_larger = sliding(sample), sliding(larger)
    assert_close(at_crop["score_map"], expected[:, :, None, None])
    assert_close(at_crop["features"], fixed["features"])

    body, head = body_and_head(network)
    maps, window = body(images(larger)), body(images(sample[:1])).shape[-1]
    scores = slide(head, maps, window)
    assert scores.shape[-1] > 1
    assert_close(at_larger["score_map"], scores)
    assert_close(at_larger["logits"], scores.mean((2, 3)))
    pools = isinstance(head[0], nn.AdaptiveAvgPool2d)
    assert ("class_maps" in at_larger) == (version.manifest.class_grid is not None) == pools
    if pools:
        assert_close(at_larger["class_maps"], slide(head, maps, 1))

    for filename in CLASSIFIER, CONVOLUTIONAL:
        onnx.checker.check_model(registry.file(version, filename), full_check=True)
        assert not {"BatchNormalization", "Shape", "Dropout"} & set(operators(registry, version, filename))


def test_lrn_is_one_node_and_auxiliary_heads_are_gone(registry):
    network, version = registered(registry, "googlenet-2014")
    found = operators(registry, version, CLASSIFIER)
    assert (found.count("LRN"), found.count("Gemm"), found.count("Conv")) == (2, 1, 57)
    assert hasattr(network, "aux1")
    assert not hasattr(load_network(registry, version), "aux1")


def test_a_cell_is_the_crop_that_the_grid_says(registry):
    network, version = registered(registry, "lenet5")  # it has no padding
    sample = pixels(45, 52)
    scores = open_graph(registry, version, CONVOLUTIONAL)(sample)["score_map"]
    assert version.manifest.score_grid == Grid(stride=4, centre=15.5)
    assert scores.shape == (1, 10, 4, 6)
    assert_close(scores[:, :, 2, 5], network(images(sample[:, 8:40, 20:52])))


def test_features_are_what_the_output_layer_reads(registry):
    network, version = registered(registry, "resnet20-cifar")
    for filename, sample in (CLASSIFIER, pixels(32, 32)), (CONVOLUTIONAL, pixels(40, 51)):
        outputs = open_graph(registry, version, filename)(sample)
        assert_close(network.fc(torch.from_numpy(outputs["features"])), outputs["logits"])


OVERFEAT_MAPS = {
    (245, 245): (3, 3),
    (281, 317): (6, 9),
    (317, 389): (9, 15),
    (389, 461): (15, 21),
    (425, 497): (18, 24),
    (461, 569): (21, 30),
}


@pytest.mark.parametrize("narrow", [True, pytest.param(False, marks=SLOW)], ids=["narrowed", "whole"])
@pytest.mark.parametrize(
    ("name", "pool", "window", "size", "stride"),
    [
        ("overfeat-accurate", 3, 5, (281, 317), 12),
        ("overfeat-fast", 2, 6, (279, 311), 16),
    ],
)
def test_overfeats_graph_equals_pooling_at_each_offset(registry, name, pool, window, size, stride, narrow):
    network, version = registered(registry, name, narrow=narrow)
    offset = open_graph(registry, version, OFFSET)
    scores = offset(pixels(*size))["score_map"]

    body, head = body_and_head(network)
    unpooled = body[:-1](images(pixels(*size)))
    interleaved = torch.full(scores.shape, torch.nan)
    for y, x in np.ndindex(pool, pool):
        pooled = functional.max_pool2d(unpooled[:, :, y:, x:], pool)
        interleaved[:, :, y::pool, x::pool] = slide(head, pooled, window)
    assert_close(scores, interleaved)
    assert version.manifest.score_grid.stride == pool * stride
    if name == "overfeat-accurate":
        assert {size: offset(pixels(*size))["score_map"].shape[2:] for size in OVERFEAT_MAPS} == OVERFEAT_MAPS


def test_a_mean_image_is_in_both_graphs_and_kept_with_the_weights(registry):
    network, mean = build("resnet20-cifar").eval(), torch.rand(3, 32, 32)
    network.preprocess = MeanImage(mean, (0.2, 0.3, 0.4))
    version = register_network(registry, "m", network, manifest_for("resnet20-cifar"))
    sample = pixels(32, 32)
    expected = nn.Sequential(*network.layers().values())(
        (images(sample) - mean) / torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1)
    )
    for filename in CLASSIFIER, CONVOLUTIONAL:
        assert_close(open_graph(registry, version, filename)(sample)["logits"], expected)
    assert_close(load_network(registry, version)(images(sample)), expected)
    assert version.manifest.preprocessing.std == (0.2, 0.3, 0.4)


def test_whitening_is_in_the_one_graph_that_it_allows(registry):
    manifest = manifest_for("nin-cifar")
    network, centre, matrix = untrained_network(manifest), torch.randn(3072) / 9, torch.randn(3072, 3072) / 55
    network.preprocess = Whiten(centre, matrix)
    version = register_network(registry, "w", network, manifest)
    sample = pixels(32, 32, count=2)
    levels = images(sample).flatten(1) * 255
    rows = (levels - levels.mean(1, keepdim=True)) / (levels.var(1, correction=0, keepdim=True) + 10).sqrt()
    expected = nn.Sequential(*network.layers().values())(((rows - centre) @ matrix).view(2, 3, 32, 32))

    assert set(version.manifest.files) == {CLASSIFIER, WEIGHTS}
    assert (version.manifest.scales, version.manifest.score_grid) == ((), None)
    assert_close(open_graph(registry, version, CLASSIFIER)(sample)["logits"], expected)
    assert_close(load_network(registry, version)(images(sample)), expected)


def test_a_grey_network_sees_the_luma_of_a_colour_image():
    colour = pixels(32, 32)
    grey = (images(colour) * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(1, keepdim=True)
    assert_close(build("lenet").preprocess(images(colour)), (grey - 0.1307) / 0.3081)


def test_a_network_in_training_is_registered_and_left_as_it_was(registry):
    network = build("maxout-mnist").to(memory_format=torch.channels_last)
    version = register_network(registry, "m", network, manifest_for("maxout-mnist"))
    assert network.training
    assert_close(
        load_network(registry, version)(images(pixels(28, 28))), network.eval()(images(pixels(28, 28)))
    )


def test_the_check_notices_a_slightly_wrong_graph(tmp_path):
    network = untrained_network(manifest_for("resnet20-cifar"))
    onnx.save(fixed_graph(network, 32), tmp_path / CLASSIFIER)
    network.layer3[2].bn2.eps = 0.05
    with pytest.raises(CnnregError, match="differs from torch in its logits"):
        Check(tmp_path / CLASSIFIER, network).against(lambda network, x: {"logits": network(x)}, 2, 32, 32)


def test_a_graph_that_differs_from_torch_is_not_registered(registry):
    network = build("lenet")
    network.fc2.register_forward_hook(lambda _layer, _inputs, output: 2 * output)  # no graph has this
    with pytest.raises(CnnregError, match="differs from torch"):
        register_network(registry, "lenet", network, manifest_for("lenet"))
    assert registry.versions() == []


def test_a_deep_plain_network_that_amplifies_rounding_still_registers(registry):
    manifest = manifest_for("plain110-cifar")
    network = untrained_network(manifest)
    torch.optim.swa_utils.update_bn([torch.rand(8, 3, 32, 32, generator=torch.manual_seed(0))], network)
    sample = images(pixels(32, 32))
    assert (network(sample) - network(sample + 1e-7)).abs().max() > 1e-4
    assert register_network(registry, "deep", network, manifest).number == 1


def test_weights_that_overflow_are_not_registered(registry):
    network = build("lenet")
    for parameter in network.parameters():
        parameter.fill_(1e12)
    with pytest.raises(InputError, match="not finite"):
        register_network(registry, "lenet", network, manifest_for("lenet"))


def test_a_version_without_torch_weights_says_so(registry):
    with pytest.raises(ConflictError, match="tiny:1 is imported and has no torch weights"):
        load_network(registry, register_tiny(registry, kind="imported"))
