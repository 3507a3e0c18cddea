"""`export --weights` with a model's own preprocessing, against the pipeline that trained it."""

import json
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from click.testing import CliRunner
from torch.nn.functional import pad
from torchvision import transforms

from cnnreg import Classifier
from cnnreg.cli.commands.export import export
from cnnreg.converters.catalogue import lookup
from cnnreg.converters.convert import load_network
from cnnreg.converters.export import export_network
from cnnreg.converters.networks import build
from cnnreg.converters.preprocessing import PreprocessingOptions, as_options
from cnnreg.converters.weights_config import config_for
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


@pytest.mark.slow
def test_the_command_takes_options_and_prints_what_it_assumed(registry, layers, tmp_path):
    options = "--resize 40x24 --interpolation bicubic --preset caffe --activation sigmoid"
    done = cnnreg("export", NAME, "--weights", tmp_path / "w.pth", *options.split(), "--registry", registry)
    assert "Assumed --resize 40x24 --crop 40x24 --interpolation bicubic" in done.stderr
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


def test_a_short_side_replaces_a_repositorys_squash():
    squashing = PreprocessingOptions(fit="squash", resize=(224, 224), crop=(224, 224), mean=(0,), std=(1,))
    options = PreprocessingOptions(resize=256).over(squashing)
    steps = options.resolve(options.crop)
    assert (steps.fit, steps.resize, steps.crop) == ("crop", 256, 224)


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
def test_the_printed_options_can_be_given_back_and_changed(fit):
    usual = lookup("resnet18").preprocessing

    def parsed(line):
        given = export.make_context("export", ["resnet18", *line.split()]).params
        fields = {name: given.get(name) for name in PreprocessingOptions.__struct_fields__}
        return PreprocessingOptions(**fields).over(PreprocessingOptions.of(usual)).resolve(224)

    steps = parsed(f"--fit {fit}")
    assert parsed(as_options(steps)) == steps
    assert parsed(as_options(usual).replace("--resize 256", "--resize 224x224")).fit == "squash"


def test_a_wrappers_own_normalisation_is_used(registry, layers, tmp_path):
    mean, std = torch.tensor([[0.1, 0.5, 0.9], [0.5, 0.3, 0.7]]).view(2, 1, 3, 1, 1)
    state = {f"net.{key}": value for key, value in torch.load(tmp_path / "w.pth").items()}
    torch.save(state | {"normalize.mean": mean, "normalize.std": std}, tmp_path / "w.pth")
    version = export_network(registry, NAME, weights=tmp_path / "w.pth")
    image = transforms.ToTensor()(transforms.CenterCrop(32)(transforms.Resize(32)(PHOTO)))
    assert_classifies(registry, version, layers((image - mean) / std)[0].softmax(0))

    torch.save(state | {"pixel_mean": 255 * mean, "pixel_std": 255 * std}, tmp_path / "w.pth")
    with pytest.raises(UsageError, match="pixel_mean, pixel_std are not one normalisation"):
        export_network(registry, NAME, weights=tmp_path / "w.pth")


def test_the_config_that_timm_saves_describes_our_network_unless_it_is_a_variant(tmp_path):
    def config_of(**arguments):
        with torch.device("meta"):
            model = timm.create_model("resnet18", num_classes=3, **arguments)
        timm.models._hub.save_config_for_hf(model, tmp_path / "config.json")
        return config_for(lookup("resnet18"), tmp_path / "model.safetensors", print)

    assert config_of(drop_rate=0.1).architecture == "resnet18"
    for variant in ({"global_pool": "max"}, {"act_layer": "gelu"}):
        with pytest.raises(InputError, match="describes a variant"):
            config_of(**variant)


def test_a_filter_that_we_lack_is_not_replaced_unasked(registry, layers, tmp_path):
    stated = {"input_size": [3, 32, 32], "interpolation": "box", "mean": [0.4] * 3, "std": [0.2] * 3}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet20_cifar", **stated}))
    with pytest.raises(UsageError, match="the box filter"):
        export_network(registry, NAME, weights=tmp_path / "w.pth")


def test_a_head_of_several_layers_is_taken_once_its_activation_is_stated(registry, layers, tmp_path):
    nn = torch.nn
    head = [nn.Linear(64, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)]
    model = nn.Sequential(OrderedDict(trunk=layers[:-1], classifier=nn.Sequential(*head))).eval()
    safetensors.torch.save_file(model.state_dict(), path := tmp_path / "w.safetensors")
    with pytest.raises(InputError, match="give their widths, as in --hidden"):
        export_network(registry, NAME, weights=path)
    words = [NAME, "--weights", str(path), "--hidden", "64, 64", "--registry", str(registry)]
    CliRunner().invoke(export, words, catch_exceptions=False)
    version = registry.resolve(NAME)
    image = transforms.ToTensor()(transforms.CenterCrop(32)(transforms.Resize(32)(PHOTO)))[None]
    stored = load_network(registry, version)
    expected = model(stored.preprocess(image))
    assert_classifies(registry, version, expected[0].softmax(0))
    torch.testing.assert_close(stored(image), expected)
