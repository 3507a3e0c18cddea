"""Layers, strongest activations and responses."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from cnnreg.converters.catalogue import CATALOGUE
from cnnreg.converters.networks import build
from cnnreg.converters.networks.preprocessing import Whiten
from cnnreg.errors import ConflictError, InputError, NotFoundError, UsageError
from cnnreg.explain import inside
from cnnreg.explain.crops import sample_crops
from cnnreg.explain.layers import feature_maps, find_layer
from cnnreg.explain.photos import Photo
from cnnreg.explain.responses import deviations, responding_layers
from cnnreg.explain.strongest import patch, strongest
from tests.explain.scenes import red_detector
from tests.support import picture


@pytest.fixture
def subject_of(registry):
    return lambda name: inside.Subject.load(registry, registry.resolve(name))


def shapes_only(name):
    with torch.device("meta"):
        return build(name)


@pytest.mark.parametrize(
    ("network", "asked", "name", "source", "field"),
    [
        ("zfnet", "features.12", "features.12", "features.13", 139),
        ("zfnet", "features.4", "features.4", "features.5", 27),
        ("vgg16", None, "features.21", "features.22", 92),
        ("vgg16", "features", "features", "features.30", 212),
        ("resnet18", "conv1", "conv1", "relu", 7),
        ("resnet18", "layer2", "layer2", "layer2.1", 99),
        ("resnet18", "layer1.0.conv2", "layer1.0.conv2", "layer1.0.bn2", 27),
        ("googlenet", "inception3a.branch1", "inception3a.branch1", "inception3a.branch1.relu", 27),
        ("maxout-mnist", "features.5", "features.5", "features.6", 25),
    ],
)
def test_layers_are_found_by_name(network, asked, name, source, field):
    layer = find_layer(shapes_only(network), CATALOGUE[network].preprocessing.crop, asked)
    assert (layer.name, layer.source, layer.map.field) == (name, source, field)


def test_every_family_has_a_default_layer():
    for entry in {entry.family: entry for entry in reversed(CATALOGUE.values())}.values():
        layer = find_layer(shapes_only(entry.name), entry.preprocessing.crop)
        assert layer.map.side > 1
        assert layer.map.field > entry.preprocessing.crop / 8


def test_a_wrong_layer_or_map_is_refused_with_the_right_ones(subject_of):
    with pytest.raises(UsageError, match=r"'fc1'; the main ones are conv1, conv2$"):
        subject_of("taught").layer("fc1")
    with pytest.raises(UsageError, match="conv2 has maps 0 to 15, and no map 16"):
        subject_of("taught").layer(None, [15, 16])


@torch.no_grad()
def test_maps_inside_a_block_are_not_overwritten_by_its_relu(subject_of):
    network, images = subject_of("residual").network, torch.rand(2, 3, 32, 40)
    block = network.layer1[0]
    stem = network.bn1(network.conv1(network.preprocess(images))).relu()
    expected = block.bn1(block.conv1(stem))
    assert expected.min() < 0
    torch.testing.assert_close(
        feature_maps(network, find_layer(network, 32, "layer1.0.bn1"), images), expected
    )


def test_the_nine_strongest_are_found_across_batches_with_their_patches():
    network, random = red_detector(pooled=True), np.random.default_rng(0)
    images, reds = torch.zeros(20, 3, 32, 32), random.permutation(np.linspace(0.4, 1, 20))
    for image, red, (top, left) in zip(images, reds, 1 + 2 * random.integers(14, size=(20, 2)), strict=True):
        image[0, top : top + 4, left : left + 4] = red
    layer = find_layer(network, 32, "conv")
    (hits,) = strongest(network, layer, images.split(7), 9, [0]).values()
    assert [hit.image for hit in hits] == np.argsort(-reds)[:9].tolist()
    for hit in hits:
        assert hit.activation == pytest.approx(reds[hit.image] - 0.2)
        assert torch.equal(
            images[hit.image, 0][patch(layer, hit.unit, 32, 32)] > 0, torch.ones(4, 4, dtype=bool)
        )


def test_cells_that_see_mostly_padding_never_win():
    network, image = red_detector(pooled=True), torch.zeros(1, 3, 32, 32)
    image[0, 0, :3, :3], image[0, 0, 11:15, 19:23] = 1, 0.4
    layer = find_layer(network, 32, "conv")
    assert feature_maps(network, layer, image).argmax() == 0
    assert strongest(network, layer, [image], 1, 1)[0][0].unit == (0, 6, 10)


def test_responses_are_the_spread_after_normalisation_over_all_images(subject_of):
    network, images = subject_of("residual").network, torch.rand(7, 3, 32, 32) * torch.rand(7, 1, 1, 1)
    first = network.bn1(network.conv1(network.preprocess(images)))
    block = network.layer1[0]
    second = block.bn1(block.conv1(first.relu()))
    third = block.bn2(block.conv2(second.relu()))
    found = deviations(network, images.split(4))
    assert len(found) == 19
    assert found[:3] == pytest.approx([x.std(correction=0).item() for x in (first, second, third)], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [("resnet50", nn.BatchNorm2d, 16), ("vgg16", nn.Conv2d, 13), ("lenet5", None, 0)],
)
def test_only_3x3_convolutions_respond(name, kind, count):
    assert [type(layer) for layer in responding_layers(shapes_only(name))] == [kind] * count


def test_a_sample_skips_broken_files_and_counts_copies_once(registry, photos, tmp_path):
    data, remarks = shutil.copytree(photos / "a", tmp_path / "some"), []
    shutil.copy(data / "0.png", data / "copy.png")
    (data / "broken.png").write_bytes(b"not a picture")
    crops = sample_crops(data, registry.resolve("taught"), 100, remarks.append)
    assert crops.description == "6 of the 8 images in some"
    assert sum(map(len, crops.batches("test"))) == 6
    assert ["broken.png" in remark for remark in remarks] == [True]
    assert sample_crops(photos, registry.resolve("taught"), 5).description == "5 of the 12 images in photos"


def test_evolution_starts_from_the_untrained_weights(subject_of, photos, folder, tmp_path):
    subject = subject_of("taught")
    crops = sample_crops(photos, subject.version, 12)
    grown = inside.explain_evolution(subject, crops, folder / "epochs", maps=[3, 1])
    assert grown.facts == {"layer": "conv2", "maps": [3, 1], "epochs": [0, 1, 2]}
    frozen = shutil.copytree(folder / "epochs", tmp_path / "frozen")
    shutil.copy(frozen / "epoch-002.safetensors", frozen / "epoch-000.safetensors")
    changed = np.array(inside.explain_evolution(subject, crops, frozen, maps=[3, 1]).picture) != grown.picture
    assert 0 < changed.any(axis=(0, 2)).nonzero()[0].max() < grown.picture.width / 4  # the first column alone
    with pytest.raises(NotFoundError, match="holds no epochs"):
        inside.explain_evolution(subject, crops, tmp_path)


@pytest.mark.parametrize("last", [0, 7, 8, 9, 20, 64, 474])
def test_epochs_are_spread_from_first_to_last(last):
    chosen = inside.spread_epochs(range(last + 1))
    assert (chosen[0], chosen[-1], len(set(chosen))) == (0, last, min(8, last + 1))
    assert chosen == sorted(chosen)


def test_a_residual_network_has_patches_but_no_projections(subject_of, photos):
    subject = subject_of("residual")
    with pytest.raises(ConflictError, match="deconv needs a sequential network"):
        inside.explain_deconv(subject, Photo.open(picture()))
    nine = inside.explain_top9(subject, sample_crops(photos, subject.version, 12))
    assert "can't follow branches" in nine.caption
    assert [len({hit["source"] for hit in row["hits"]}) for row in nine.facts["maps"]] == [9] * 4


def test_whitening_gets_the_centre_and_other_networks_the_whole_photo(subject_of):
    subject, photo = subject_of("residual"), Photo.open(picture(96, 48))
    assert subject.view(photo).shape == (32, 64, 3)
    with pytest.raises(InputError, match="over 8:1"):
        subject.view(Photo.open(picture(400, 40)))
    subject.network.preprocess = Whiten(torch.zeros(1), torch.zeros(1))
    assert np.array_equal(subject.view(photo), photo.at(32, subject.version.manifest.preprocessing)[:, 16:48])


def test_dead_maps_and_fewer_than_nine_images_still_draw(subject_of, tmp_path):
    subject = subject_of("taught")
    subject.network.conv2.bias.fill_(-1e6)
    Image.new("RGB", (1, 1)).save(tmp_path / "dot.png")
    with np.errstate(all="raise"):
        nine = inside.explain_top9(subject, sample_crops(tmp_path, subject.version, 9), maps=[0])
        maps = inside.explain_activations(subject, Photo.open(tmp_path / "dot.png"), maps=[0])
    assert [hit["activation"] for hit in nine.facts["maps"][0]["hits"]] == [0]
    assert maps.facts["maps"] == [{"map": 0, "activation": 0}]
