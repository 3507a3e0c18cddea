import subprocess
import sys

import pytest
import torch
import torchvision
from torch import nn

from cnnreg.converters.catalogue import CATALOGUE, OPTIONS
from cnnreg.converters.geometry import output_maps
from cnnreg.converters.networks import build
from cnnreg.converters.networks.layers import Maxout, UnscaledDropout
from cnnreg.converters.summary import summarize
from cnnreg.errors import NotFoundError, UsageError
from tests.converters.oracles import assert_close, imagenet_normalized, images, pixels
from tests.converters.stand_in import torchvision_model
from tests.support import cnnreg, json_lines


def skeleton(name, classes=None, **options):
    with torch.device("meta"):
        return build(name, classes, options)


def count(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize("name", CATALOGUE)
def test_a_network_has_the_parameters_that_the_catalogue_states(name):
    network = skeleton(name)
    network.drop_auxiliary()
    assert count(network) == CATALOGUE[name].parameters


@pytest.mark.parametrize(
    ("name", "options", "parameters"),
    [
        ("googlenet", {}, 13_004_888),
        ("googlenet-2014", {}, 13_378_280),
        ("resnet18", {"shortcut": "A"}, 11_515_688),
        ("resnet18", {"shortcut": "C"}, 12_043_816),
        ("resnet34", {"shortcut": "A"}, 21_623_848),
        ("resnet34", {"shortcut": "C"}, 22_716_840),
        ("resnet50", {"stride-on": "1x1"}, 25_557_032),
        ("resnet20-cifar", {"shortcut": "B"}, 269_722 + 2_752),
    ],
)
def test_parameters_with_options_and_auxiliary_heads(name, options, parameters):
    assert count(skeleton(name, **options)) == parameters


@pytest.mark.parametrize(
    ("name", "sides"),
    [
        ("lenet", [30, 15, 13, 6]),
        ("lenet5", [28, 14, 10, 5]),
        ("alexnet-2012", [55, 27, 13, 6]),
        ("maxout-mnist", [28, 21, 10, 9, 4, 6, 3]),
        ("maxout-cifar", [32, 33, 16, 15, 7, 9, 5]),
        ("nin", [54, 27, 13, 6]),
        ("nin-cifar", [32, 16, 8]),
        ("overfeat-fast", [56, 28, 24, 12, 6]),
        ("overfeat-accurate", [108, 36, 30, 15, 5]),
        ("zfnet", [110, 55, 26, 13, 6]),
        ("googlenet-2014", [112, 56, 28, 14, 7]),
        ("bn-inception", [112, 56, 28, 14, 7]),
        ("plain20-cifar", [32, 16, 8]),
    ],
)
def test_maps_have_the_papers_sizes_and_geometry_knows_them(name, sides, no_gradients):
    network, crop = build(name).eval(), CATALOGUE[name].preprocessing.crop
    maps, x, seen = output_maps(network, crop), network.preprocess(torch.rand(1, 3, crop, crop)), []
    for key, layer in network.layers().items():
        x = layer(x)
        assert x.shape[1:] == (maps[key].channels, maps[key].side, maps[key].side)[: x.ndim - 1]
        if seen[-1:] != [maps[key].side]:
            seen.append(maps[key].side)
    assert seen == [*sides, 1]


@pytest.mark.parametrize(
    ("name", "options", "layer"),
    [
        ("zfnet", {}, "features.4"),
        ("resnet50", {}, "layer2.1"),
        ("resnet50", {"stride-on": "1x1"}, "layer2.1"),
        ("googlenet-2014", {}, "inception3a"),
    ],
)
def test_a_receptive_field_is_the_pixels_that_reach_a_cell(name, options, layer):
    network = build(name, 2, options).eval()
    for module in list(network.modules()):
        for key, child in module.named_children():  # make every path pass its gradient on
            if isinstance(child, nn.MaxPool2d):
                window = child.kernel_size, child.stride, child.padding, child.ceil_mode
                setattr(module, key, nn.AvgPool2d(*window))
    layers = network.layers()
    image = torch.rand(1, 3, 224, 224, requires_grad=True)
    nn.Sequential(*list(layers.values())[: list(layers).index(layer) + 1])(image)[
        0, :, 12, 12
    ].sum().backward()
    reached = image.grad.abs().sum((0, 1, 2)).nonzero()
    first, last = int(reached[0]), int(reached[-1])

    found = output_maps(network, 224)[layer]
    assert (found.field, found.centre + 12 * found.stride) == (last - first + 1, (first + last) / 2)


def test_zfnet_has_the_papers_receptive_fields():
    rows = [row for row in summarize(CATALOGUE["zfnet"], {}) if row.layer.startswith("conv")]
    assert [row.receptive_field for row in rows] == [7, 27, 75, 107, 139]
    assert [row.stride for row in rows] == [2, 8, 16, 16, 16]


QUICK = {"alexnet", "googlenet", "resnet18", "resnet50"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name, entry in CATALOGUE.items()
        if entry.published
    ],
)
def test_a_network_matches_torchvision_on_the_same_weights(name, no_gradients):
    theirs, ours, sample = torchvision_model(name), build(name).eval(), pixels(224, 224)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(images(sample)), theirs(imagenet_normalized(sample)))


def test_published_files_are_the_ones_that_torchvision_names():
    for name, entry in CATALOGUE.items():
        if entry.published:
            weights = torchvision.models.get_model_weights(name.replace("-", "_"))["IMAGENET1K_V1"]
            assert entry.published[-1].url == weights.url
            assert weights.meta["num_params"] == entry.parameters


def test_the_papers_stride_placement_matches_torchvision_with_its_strides_moved(no_gradients):
    theirs, sample = torchvision_model("resnet50"), pixels(96, 96)
    for block in theirs.layer2[0], theirs.layer3[0], theirs.layer4[0]:
        block.conv1.stride, block.conv2.stride = (2, 2), (1, 1)
    ours = build("resnet50", options={"stride-on": "1x1"}).eval()
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(images(sample)), theirs(imagenet_normalized(sample)))


def test_googlenets_auxiliary_heads_match_torchvision(no_gradients):
    theirs, ours, sample = torchvision_model("googlenet"), build("googlenet").eval(), pixels(224, 224)
    ours.load_state_dict(theirs.state_dict())
    theirs.training = True  # gives the auxiliary logits, with every layer still in eval mode
    expected = theirs(imagenet_normalized(sample))
    logits, (first, second) = ours.with_auxiliary(images(sample))
    assert_close(logits, expected.logits)
    assert_close(first, expected.aux_logits1)
    assert_close(second, expected.aux_logits2)


@pytest.mark.parametrize("name", ["lenet", "nin-cifar", "googlenet-2014"])
def test_replacing_the_output_keeps_everything_before_it(name, no_gradients):
    network, crop = build(name).eval(), CATALOGUE[name].preprocessing.crop
    sample = images(pixels(crop, crop))
    features = network.split()[0](sample)
    network.replace_output(3)
    trunk, top = network.split()
    logits, auxiliary = network.with_auxiliary(sample)
    assert torch.equal(trunk(sample), features)
    assert torch.equal(top(features), logits)
    assert {output.shape for output in (logits, *auxiliary)} == {(1, 3)}


def test_alexnets_lrn_is_the_papers_formula():
    lrn = skeleton("alexnet-2012").layers()["features.2"]
    x = 100 * torch.rand(1, 8, 1, 1)
    sums = torch.stack([x[:, max(0, i - 2) : i + 3].square().sum(1) for i in range(8)], 1)
    assert_close(lrn(x), x / (2 + 1e-4 * sums) ** 0.75)


def test_maxout_takes_adjacent_channels_and_its_input_dropout_does_not_rescale():
    assert Maxout(2)(torch.tensor([[1.0, 5, 4, 2, -1, -3]])).tolist() == [[5, 4, -1]]
    assert UnscaledDropout(0.2)(torch.ones(1000)).unique().tolist() == pytest.approx([0, 1])


def test_bn_inceptions_reduction_is_ceil_mode_pooling_on_even_maps():
    x = torch.rand(1, 2, 28, 28)
    halve = skeleton("bn-inception").layers()["inception3c"]["branch4"]
    assert torch.equal(halve(x), nn.MaxPool2d(3, 2, ceil_mode=True)(x))


def test_wrong_names_and_options_say_what_exists():
    with pytest.raises(NotFoundError, match=r"lenet5.*plain110-cifar"):
        build("resnet19")
    with pytest.raises(UsageError, match=r"plain18 has no --shortcut.*resnet18"):
        build("plain18", options={"shortcut": "A"})
    with pytest.raises(UsageError, match="A, B, C"):
        build("resnet18", options={"shortcut": "D"})


def test_the_list_of_networks_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "cnnreg", "networks", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    listed = {row["name"]: row for row in json_lines(done.stdout)}
    assert "catalogue" in done.stderr
    assert "torch" not in done.stderr
    assert len(listed) == 42
    assert (listed["lenet5"]["parameters"], listed["lenet5"]["input"]) == (61_706, [1, 32, 32])
    assert listed["zfnet"]["weights"] is None
    assert "25,557,032  published" in cnnreg("networks").stdout


def test_the_layers_of_a_network_are_printed():
    text = cnnreg("networks", "resnet18", "--shortcut", "a").stdout
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "conv1 conv 7×7/2, pad 3 64×112×112 9,408 7 2" in lines
    assert "layer4.1 3×3 3×3 + identity 512×7×7 4,720,640 435 32" in lines
    assert lines[-1] == "total 11,515,688"


def test_the_command_line_offers_every_option_of_the_catalogue():
    text = cnnreg("export", "--help").stdout.lower()
    assert all(f"--{name} [{'|'.join(values)}]".lower() in text for name, values in OPTIONS.items())
