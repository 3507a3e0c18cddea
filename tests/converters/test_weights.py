import argparse
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from cnnreg.converters.labels import imagenet_labels, imagenet_synsets, read_labels
from cnnreg.converters.networks import build
from cnnreg.converters.weights import network_from, read_weights
from cnnreg.errors import InputError
from tests.converters.oracles import assert_close, imagenet_normalized, images, manifest_for, pixels
from tests.converters.stand_in import torchvision_model, unsettle_batch_norms

NAME = "resnet20-cifar"


@pytest.fixture(scope="module")
def state():
    return unsettle_batch_norms(build(NAME)).state_dict()


def load(path, name=NAME):
    return network_from(read_weights(path), manifest_for(name), path.name)


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


CHECKPOINTS = {
    "bare": lambda state: state,
    "data parallel": lambda state: {"epoch": 3, "state_dict": prefixed("module.", state), "optimizer": {}},
    "parallel in part": lambda state: {k.replace("layer1.", "layer1.module."): v for k, v in state.items()},
    "compiled": lambda state: {"model_state_dict": prefixed("module._orig_mod.", state)},
    "lightning": lambda state: {"state_dict": prefixed("model.", state)},
    "with arguments": lambda state: {"model": state, "args": argparse.Namespace(lr=1), "top1": np.float64(1)},
    "without counters": lambda state: {k: v for k, v in state.items() if "num_batches" not in k},
    "double": lambda state: {key: value.double() for key, value in state.items()},
}


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpoints_as_scripts_save_them_load(tmp_path, state, form, zipped):
    torch.save(CHECKPOINTS[form](state), tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(load(tmp_path / "w.pth").state_dict(), state, rtol=0, atol=0)


def test_safetensors_load_in_half_precision_and_under_any_name(tmp_path, state):
    safetensors.torch.save_file({key: value.half() for key, value in state.items()}, tmp_path / "w.pth")
    torch.testing.assert_close(load(tmp_path / "w.pth").state_dict(), state, rtol=1e-3, atol=1e-6)


def test_timms_vgg_loads(tmp_path, no_gradients):
    with torch.device("meta"):
        theirs = timm.create_model("vgg11").eval()
    for parameter in theirs.to_empty(device="cpu").parameters():
        parameter.uniform_(-0.04, 0.04)
    safetensors.torch.save_file(theirs.state_dict(), path := tmp_path / "w.safetensors")
    sample = pixels(224, 224)
    assert_close(load(path, "vgg11")(images(sample)), theirs(imagenet_normalized(sample)))
    path.unlink()


@pytest.mark.parametrize("aux_logits", [True, False])
def test_googlenet_loads_with_or_without_auxiliary_heads(tmp_path, aux_logits, no_gradients):
    theirs, sample = torchvision_model("googlenet", aux_logits=aux_logits), pixels(224, 224)
    torch.save(theirs.state_dict(), tmp_path / "w.pth")
    assert_close(load(tmp_path / "w.pth", "googlenet")(images(sample)), theirs(imagenet_normalized(sample)))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_not_run(tmp_path, state, zipped):
    checkpoint = {"state_dict": state, "extra": Trap(tmp_path / "ran")}
    torch.save(checkpoint, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match="pickled code"):
        load(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


def test_a_whole_pickled_model_says_how_to_save_it(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "w.pth")
    with pytest.raises(InputError, match=r"torch.nn.modules.linear.Linear.*state_dict\(\)"):
        load(tmp_path / "w.pth")


def test_torchs_oldest_format_is_refused_with_its_cause(tmp_path):
    (tmp_path / "pickle").write_bytes(b"x")
    with tarfile.open(tmp_path / "w.pth", "w") as archive:
        archive.add(tmp_path / "pickle", "pickle")
    with pytest.raises(InputError, match="tar archive"):
        load(tmp_path / "w.pth")


@pytest.mark.parametrize("keep", [0, 5, 100, 500_000])
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_truncated_file_is_refused(tmp_path, state, save, keep):
    save(state, path := tmp_path / "w")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match="is not a whole"):
        load(path)


@pytest.mark.parametrize("text", ["<!DOCTYPE html>", "version https://git-lfs", "cannot\nconnect\n"])
def test_a_file_of_text_is_refused(tmp_path, text):
    (tmp_path / "w.pth").write_text(text)
    with pytest.raises(InputError, match=r"w\.pth"):
        load(tmp_path / "w.pth")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda state: [1, 2], "holds no state_dict"),
        (lambda state: {"ema": state}, "holds no state_dict"),
        (lambda state: build("lenet").state_dict(), "lacks bn1.weight"),
        (lambda state: build("resnet32-cifar").state_dict(), "also has 'layer1.3.conv1.weight'"),
        (lambda state: build(NAME, 4).state_dict(), "4 classes, not 10.*--labels"),
        (lambda state: state | {"conv1.weight": torch.zeros(16, 1, 3, 3)}, r"\[16, 1, 3, 3\], not \[16, 3"),
        (lambda state: state | {"fc.bias": torch.full([10], torch.nan)}, "not finite in fc.bias"),
        (lambda state: state | {"preprocess.matrix": torch.zeros(2)}, "preprocess"),
        (lambda state: state | {"preprocess.image": torch.zeros(2)}, "preprocess"),
    ],
)
def test_weights_that_do_not_fit_say_why(tmp_path, state, content, message):
    torch.save(content(state), tmp_path / "w.pth")
    with pytest.raises(InputError, match=message):
        load(tmp_path / "w.pth")


def test_imagenets_classes_are_distinct_and_in_the_order_of_the_published_weights():
    reference, labels = timm.data.ImageNetInfo(), imagenet_labels()
    assert list(imagenet_synsets()) == reference.label_names()
    assert len({label.casefold() for label in labels}) == 1000
    renamed = {label for i, label in enumerate(labels) if label not in reference.index_to_description(i)}
    assert renamed == {"crane bird", "crane machine"}
    assert labels[281] == "tabby"


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("l.txt", "ant\nsea lion\nGrüße\n"),
        ("l.txt", "\ufeffant \r\n\r\nsea lion\r\nGrüße"),
        ("l.json", '["ant", "sea lion", "Grüße"]'),
        ("l.json", '{"1": "sea lion", "0": "ant", "2": "Grüße"}'),
        ("l.json", '{"sea lion": 1, "ant": 0, "Grüße": 2}'),
    ],
)
def test_labels_as_users_save_them(tmp_path, filename, content):
    (tmp_path / filename).write_text(content, "utf-8", newline="")
    assert read_labels(tmp_path / filename) == ("ant", "sea lion", "Grüße")


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("l.txt", b"ant,bee", "fewer than two"),
        ("l.txt", "ant\nbee".encode("utf-16"), "UTF-8"),
        ("l.json", b'{"1": "ant", "2": "bee"}', "numbered from 0"),
        ("l.json", b"[[1]]", "list of class names"),
    ],
)
def test_unusable_labels_say_why(tmp_path, filename, content, message):
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / filename)


def test_the_usual_imagenet_label_files_are_read(tmp_path):
    ids = imagenet_synsets()
    (tmp_path / "synset.txt").write_text("".join(f"{each} one name, another\n" for each in ids))
    (tmp_path / "keras.json").write_text(
        json.dumps({index: [each, "name"] for index, each in enumerate(ids)})
    )
    for name in ("synset.txt", "keras.json"):
        assert read_labels(tmp_path / name)[281] == "tabby"
    (tmp_path / "repeats.txt").write_text("crane\nant\ncrane\n")
    assert read_labels(tmp_path / "repeats.txt") == ("crane (0)", "ant", "crane (2)")
