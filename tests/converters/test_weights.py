import argparse
import datetime
import enum
import json
import re
import tarfile
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from msgspec.structs import replace

from cnnreg.converters.catalogue import lookup
from cnnreg.converters.checkpoints import read_weights
from cnnreg.converters.labels import class_names, imagenet_labels, imagenet_synsets, read_labels, usual_labels
from cnnreg.converters.networks import build
from cnnreg.converters.weights import network_from
from cnnreg.errors import InputError
from tests.converters.oracles import assert_close, imagenet_normalized, images, manifest_for, pixels
from tests.converters.stand_in import torchvision_model, unsettle_batch_norms

NAME = "resnet20-cifar"


@pytest.fixture(scope="module")
def state():
    return unsettle_batch_norms(build(NAME)).state_dict()


def load(path, name=NAME, options=None, **settings):
    manifest = replace(manifest_for(name, options=options), labels=usual_labels(lookup(name).data_set))
    return network_from(read_weights(path), manifest, path.name, **settings)


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def renamed(state, old, new):
    return {re.sub(old, new, key): value for key, value in state.items()}


def in_sequence(state):
    """As `nn.Sequential(*network.children())` names them."""
    for number, stage in enumerate(("conv1", "bn1", "relu", "layer1", "layer2", "layer3", "pool", "fc")):
        state = renamed(state, rf"^{stage}\.", f"{number}.")
    return state


class Stage(enum.Enum):
    FIT = "fit"


class Attributes(dict):
    pass


def settings():
    values = [
        Path("data"),
        np.eye(2),
        datetime.date(2020, 1, 1),
        range(3),
        deque([1]),
        Attributes(a=1),
        b"\xff",
    ]
    values += [
        defaultdict(list, a=[1]),
        {Stage.FIT: {1, 2}},
        torch.nn.CrossEntropyLoss(),
        torch.ones(2).to_sparse(),
    ]
    values.append(values)
    return values


def adams_state():
    layer = torch.nn.Linear(64, 10)
    layer(torch.ones(64)).sum().backward()
    optimizer = torch.optim.Adam(layer.parameters())
    optimizer.step()
    return optimizer.state_dict()


CHECKPOINTS = {
    "bare": lambda state: state,
    "data parallel": lambda state: {"epoch": 3, "state_dict": prefixed("module.", state), "optimizer": {}},
    "parallel in part": lambda state: {k.replace("layer1.", "layer1.module."): v for k, v in state.items()},
    "compiled": lambda state: {"model_state_dict": prefixed("module._orig_mod.", state)},
    "lightning": lambda state: {"state_dict": prefixed("model.", state)},
    "with arguments": lambda state: {"model": state, "args": argparse.Namespace(lr=1), "top1": np.float64(1)},
    "without counters": lambda state: {k: v for k, v in state.items() if "num_batches" not in k},
    "any prefix": lambda state: {"state_dict": prefixed("learner.backbone.", state)},
    "any container": lambda state: ({"run": {"best": state}}, 3),
    "beside a loss": lambda state: prefixed("model.", state) | {"criterion.weight": torch.ones(10)},
    "with buffers": lambda state: state | {"centres": torch.ones(10, 64), "loss.pos_weight": torch.ones(10)},
    "another output name": lambda state: renamed(state, r"^fc\.", "linear."),
    "dropout before the output": lambda state: renamed(state, r"^fc\.", "fc.1."),
    "head outside": lambda state: renamed(prefixed("encoder.", state), r"^encoder\.fc", "head"),
    "head apart": lambda state: {
        "trunk": {key: value for key, value in state.items() if not key.startswith("fc.")},
        "top": {"weight": state["fc.weight"], "bias": state["fc.bias"]},
    },
    "unused old head": lambda state: (
        renamed(state, r"^fc", "out") | {"fc.weight": torch.ones(1000, 64), "fc.bias": torch.ones(1000)}
    ),
    "beside another network": lambda state: (
        prefixed("teacher.", build("nin-cifar").state_dict())
        | prefixed("student.", renamed(state, "^fc", "out"))
    ),
    "beside a network with such an output": lambda state: (
        prefixed("student.", state)
        | prefixed("teacher.", build(NAME, 10, {"shortcut": "C"}).layer1.state_dict())
        | prefixed("teacher.fc.", torch.nn.Linear(64, 10).state_dict())
    ),
    "output under two names": lambda state: (
        prefixed("net.", state) | {"head.weight": state["fc.weight"], "head.bias": state["fc.bias"]}
    ),
    "sequential": lambda state: in_sequence(state),
    "with any settings": lambda state: {"model": state, "settings": settings(), "optimizer": adams_state()},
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


@pytest.mark.parametrize(
    ("taken", "left"),
    [
        ("state_dict_ema", "state_dict"),
        ("model_ema", "model"),
        ("state_dict", "ema_state_dict"),
        ("state_dict", "current_model_state"),
        ("state_dict.model", "state_dict.teacher"),
    ],
)
def test_of_two_sets_the_frameworks_own_is_taken_and_named(tmp_path, state, taken, left):
    other, remarks = build(NAME).state_dict(), []
    torch.save({left: other, taken: state}, path := tmp_path / "w.pth")
    torch.testing.assert_close(load(path, remark=remarks.append).state_dict(), state)
    assert remarks == [
        f"The file holds weights under {left!r}, {taken!r}. Took {taken!r}; --weights-key chooses another."
    ]
    torch.testing.assert_close(load(path, key=left).state_dict(), other)


def test_what_is_left_out_is_named(tmp_path, state):
    remarks = []
    torch.save({"model": state | {"mean": torch.ones(3)}, "optimizer": adams_state()}, tmp_path / "w.pth")
    load(tmp_path / "w.pth", remark=remarks.append)
    assert remarks == ["Left out, as no part of the network: model.mean."]


def test_keys_sorted_as_text_keep_their_blocks_in_order(tmp_path):
    state = unsettle_batch_norms(build("resnet110-cifar")).state_dict()
    safetensors.torch.save_file(in_sequence(state), tmp_path / "w.safetensors")
    torch.testing.assert_close(load(tmp_path / "w.safetensors", "resnet110-cifar").state_dict(), state)


def with_head(state, *layers):
    trunk = {key: value for key, value in state.items() if not key.startswith("fc.")}
    return trunk | prefixed("fc.", torch.nn.Sequential(*layers).state_dict())


@pytest.mark.parametrize(
    ("hidden", "between", "message"),
    [
        ("16", torch.nn.ReLU(), r"calls for a layer \[16, 64\] with a bias, but it has fc.0 \[32, 64\]"),
        ("32", torch.nn.LayerNorm(32), r"several layers \(fc.1 \[32\], fc.2 \[10, 32\]\): export"),
        ("32", torch.nn.BatchNorm1d(32), "several layers"),
        ("32", torch.nn.PReLU(), "several layers"),
    ],
)
def test_hidden_layers_must_be_as_stated(tmp_path, state, hidden, between, message):
    torch.save(
        with_head(state, torch.nn.Linear(64, 32), between, torch.nn.Linear(32, 10)), tmp_path / "w.pth"
    )
    with pytest.raises(InputError, match=message):
        load(tmp_path / "w.pth", options={"hidden": hidden})


def with_unused_output(state, classes):
    return prefixed("net.", state) | prefixed("head.", torch.nn.Linear(64, classes).state_dict())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_not_run(tmp_path, state, zipped):
    checkpoint = {"state_dict": state, "extra": Trap(tmp_path / "ran")}
    torch.save(checkpoint, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(load(tmp_path / "w.pth").state_dict(), state)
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
        (
            lambda state: {"a": state, "b": build(NAME).state_dict()},
            "under 'a', 'b': choose one with --weights-key",
        ),
        (lambda state: {k: v for k, v in state.items() if "fc" not in k}, "no output layer that reads 64"),
        (
            lambda state: state | prefixed("top.", torch.nn.Linear(10, 10).state_dict()),
            "head has several layers",
        ),
        (lambda state: with_head(state, torch.nn.Linear(64, 32), torch.nn.Linear(32, 10)), "several layers"),
        (lambda state: with_head(state, torch.nn.Linear(64, 64), torch.nn.Linear(64, 10)), "several layers"),
        (lambda state: with_head(state, torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 10)), "several layers"),
        (lambda state: state | prefixed("norm.", torch.nn.LayerNorm(64).state_dict()), "several layers"),
        (lambda state: state | prefixed("embed.", torch.nn.Linear(64, 64).state_dict()), "several layers"),
        (lambda state: state | {"avgpool.p": torch.tensor([3.0])}, "also has 'avgpool.p'"),
        (lambda state: prefixed("net.", state) | {"gem.p": torch.tensor([3.0])}, "also has 'gem.p'"),
        (lambda state: with_unused_output(state, 10), r"net.fc \[10, 64\] and head .* save it with one"),
        (lambda state: with_unused_output(state, 4), r"and head \[4, 64\] could each be .* --labels"),
        (lambda state: state | {"layer1.0.gain": torch.ones(16)}, "layer1.0.gain"),
        (lambda state: state | {"attention.weight": torch.ones(1, 64, 1, 3)}, "attention.weight"),
        (
            lambda state: in_sequence(build("resnet32-cifar").state_dict()),
            r"32 weighted layers, from '0' \[16, 3",
        ),
        (
            lambda state: build("lenet").state_dict(),
            r"lacks bn1.weight.*5 weighted layers, from 'conv1' \[6, 1, 3, 3\]",
        ),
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
    (tmp_path / "own.txt").write_text("\n".join(label.upper() for label in imagenet_labels()))
    assert read_labels(tmp_path / "own.txt")[281] == "TABBY"
    (tmp_path / "repeats.txt").write_text("crane\nant\ncrane\n")
    assert read_labels(tmp_path / "repeats.txt") == ("crane (0)", "ant", "crane (2)")


def test_only_imagenets_own_classes_get_our_names():
    wordnet = list(map(timm.data.ImageNetInfo().index_to_description, range(1000)))
    names = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    for spelling in (names, wordnet, [name.replace(" ", "_") for name in names]):
        assert class_names(spelling) == imagenet_labels()
    assert class_names([*names[:2], names[3], names[2], *names[4:]])[2] == "tiger shark"
    assert class_names([*names[:-1], "our product"])[-1] == "our product"
