"""`export --weights` with a model's own preprocessing, against the pipeline that trained it."""

import json

import numpy as np
import pytest
import torch
from torch.nn.functional import pad
from torchvision import transforms

from cnnreg import Classifier
from cnnreg.converters.catalogue import lookup
from cnnreg.converters.export import export_network
from cnnreg.converters.networks import build
from cnnreg.converters.preprocessing import PreprocessingOptions
from cnnreg.errors import InputError, UsageError
from tests.converters.stand_in import unsettle_batch_norms
from tests.support import cnnreg, encode, picture

NAME, PHOTO = "resnet20-cifar", picture(91, 58)


@pytest.fixture
def layers(tmp_path):
    """Those after the preprocessing, whose weights are in w.pth."""
    network = unsettle_batch_norms(build(NAME)).eval()
    torch.save(network.state_dict(), tmp_path / "w.pth")
    return torch.nn.Sequential(*network.layers().values())


def assert_classifies(registry, version, expected):
    with Classifier(str(version), registry=registry, device="cpu") as classifier:
        [record] = classifier.classify([encode(PHOTO)])
    np.testing.assert_allclose(
        [each.probability for each in record.top],
        expected.detach().topk(min(5, len(expected))).values,
        atol=1e-5,
    )
    assert record.top[0].index == expected.argmax()


def test_the_command_takes_options_and_prints_what_it_assumed(registry, layers, tmp_path):
    options = "--resize 40x24 --interpolation bicubic --preset caffe --activation sigmoid"
    done = cnnreg("export", NAME, "--weights", tmp_path / "w.pth", *options.split(), "--registry", registry)
    assert "Assumed --fit squash --resize 40x24 --crop 40x24 --interpolation bicubic" in done.stderr
    levels = transforms.PILToTensor()(
        transforms.Resize((40, 24), transforms.InterpolationMode.BICUBIC)(PHOTO)
    )
    planes = levels.flip(0) - torch.tensor([103.939, 116.779, 123.68]).view(3, 1, 1)
    assert_classifies(registry, registry.resolve(NAME), layers(planes[None])[0].sigmoid())


def test_one_sigmoid_unit_is_two_classes(registry, tmp_path):
    network = unsettle_batch_norms(build(NAME, 1)).eval()
    torch.save(network.state_dict(), tmp_path / "w.pth")
    version = export_network(registry, NAME, weights=tmp_path / "w.pth", labels=("cat", "dog"))
    image = transforms.Compose([transforms.Resize(32), transforms.CenterCrop(32), transforms.ToTensor()])(
        PHOTO
    )
    assert_classifies(registry, version, pad(network(image[None])[0], (1, 0)).softmax(0))


def test_timms_config_is_read(registry, layers, tmp_path):
    stated = {
        "input_size": [3, 48, 48],
        "crop_pct": 0.9,
        "interpolation": "bicubic",
        "mean": [0.4] * 3,
        "std": [0.2] * 3,
    }
    config = {"architecture": "resnet20_cifar", "label_names": list("abcdefghij"), "pretrained_cfg": stated}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    version = export_network(registry, NAME, weights=tmp_path / "w.pth")
    steps = (
        transforms.Resize(53, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(48),
        transforms.ToTensor(),
    )
    assert_classifies(
        registry, version, layers((transforms.Compose(steps)(PHOTO)[None] - 0.4) / 0.2)[0].softmax(0)
    )
    assert (version.manifest.labels[1], version.manifest.scales) == ("b", (48, 54, 60))


def test_the_config_of_a_variant_with_the_same_shapes_is_not_passed_over(registry, layers, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "resnet", "hidden_act": "gelu"}))
    remarks = []
    export_network(registry, NAME, weights=tmp_path / "w.pth", remark=remarks.append)
    assert "config beside the weights is not used" in remarks[0]
    with pytest.raises(InputError, match="use `cnnreg import"):
        export_network(registry, NAME, weights=(tmp_path / "w.pth").rename(tmp_path / "pytorch_model.bin"))


def test_transformers_resnet_gives_its_own_answers(registry, tmp_path):
    import transformers

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate("abcdef")))
    model = unsettle_batch_norms(transformers.ResNetForImageClassification(config)).eval()
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 64})
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")  # whose keys are in another order
    version, same = (
        export_network(registry, "resnet18", weights=tmp_path / file)
        for file in ("model.safetensors", "pytorch_model.bin")
    )
    assert_classifies(registry, version, model(**processor(PHOTO, return_tensors="pt")).logits[0].softmax(0))
    assert same == version


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("crop", (256, 256), (224, 224))),
        ({"resize": 232}, ("crop", (232, 232), (224, 224))),
        ({"crop": 448}, ("crop", (512, 512), (448, 448))),
        ({"fit": "squash"}, ("squash", (224, 224), (224, 224))),
        ({"resize": (320, 320)}, ("squash", (320, 320), (320, 320))),
        ({"resize": (256, 256), "crop": 224}, ("squash", (256, 256), (224, 224))),
        ({"fit": "pad", "crop": (96, 64)}, ("pad", (96, 64), (96, 64))),
    ],
    ids=str,
)
def test_sizes_that_are_not_given_follow_those_that_are(given, expected):
    options = PreprocessingOptions(**given).over(PreprocessingOptions.of(lookup("resnet18").preprocessing))
    steps = options.resolve(options.crop or options.resize)
    assert (steps.fit, steps.resize_size, steps.crop_size) == expected


@pytest.mark.parametrize(
    ("network", "given", "message"),
    [
        ("lenet", {"crop": 40}, "fit only --crop 32"),
        ("nin-cifar", {"crop": 1}, "too small"),
        (NAME, {"fill": (9, 9, 9)}, "--fit pad"),
    ],
)
def test_preprocessing_that_cannot_be_right(registry, network, given, message):
    with pytest.raises(UsageError, match=message):
        export_network(registry, network, untrained=True, preprocessing=PreprocessingOptions(**given))
