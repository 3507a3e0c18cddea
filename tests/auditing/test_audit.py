import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.linear_model import Ridge

from cnnreg.errors import ConflictError, InputError
from cnnreg.registry import Registry
from cnnreg.service.auditing import audit, copies
from cnnreg.service.auditing.labels import LeaveOneOut, judge_labels
from cnnreg.service.auditing.report import check_table_destination
from tests.support import cnnreg, register_tiny

COLOURS = {"red": (200, 60, 60), "=<b>green": (60, 200, 60), "blue": (60, 60, 200)}


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CNNREG_REGISTRY", "registry")
    monkeypatch.setenv("CNNREG_DEVICE", "cpu")
    register_tiny(registry := Registry())
    yield registry
    registry.close()


def save(path, colour, random):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    blotches = (np.array(colour) + random.integers(-40, 40, (10, 10, 1))).astype(np.uint8)
    Image.fromarray(blotches).resize((40, 40)).save(path)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def test_the_command_finds_each_kind_of_fault_and_changes_nothing(registry):
    random = np.random.default_rng(0)
    for label, colour in COLOURS.items():
        for number in range(20):
            save(f"data/{'val' if number < 4 else 'train'}/{label}/{number}.png", colour, random)
    save("data/train/red/wrong.png", COLOURS["blue"], random)
    save("data/train/grey/rare.png", (128, 128, 128), random)
    ImageOps.mirror(Image.open("data/train/red/5.png")).resize((80, 80)).save(
        "data/val/red/leak.jpg", quality=95
    )
    shutil.copy("data/train/blue/6.png", "data/train/blue/twice.png")
    shutil.copy("data/train/blue/7.png", "data/train/grey/both.png")
    Path("data/train/red/broken.png").write_text("<html>")
    Path(os.fsdecode(b"data/caf\xe9.png")).touch()  # a remark names it
    before = {path: path.stat().st_mtime_ns for path in Path("data").rglob("*")}

    summary = json.loads(cnnreg("audit", "data", "--model", "tiny", "--json").stdout)
    rows = list(csv.DictReader(Path("audit.csv").read_text().splitlines()))
    assert (rows[0]["source"], rows[0]["suggested_class"]) == ("data/train/red/wrong.png", "blue")
    assert {row["source"].removeprefix("data/"): row["problems"] for row in rows if row["problems"]} == {
        "train/red/wrong.png": "likely wrong label",
        "train/grey/rare.png": "tiny class",
        "train/red/5.png": "copy in another split",
        "val/red/leak.jpg": "copy in another split",
        "train/blue/6.png": "copy",
        "train/blue/twice.png": "copy",
        "train/blue/7.png": "copy in another class",
        "train/grey/both.png": "copy in another class; tiny class",
        "train/red/broken.png": "unreadable",
    }
    assert (len(rows), summary["images"], summary["copies"], summary["tiny_classes"]) == (66, 66, 6, ["grey"])
    assert summary["classes"]["red"] == {"train": 17, "val": 5}
    assert "'=<b>green" in {row["class"] for row in rows}
    page = Path("audit.html").read_text()
    assert (page.count("data:image/jpeg"), "<b>" in page, "&lt;b&gt;green" in page) == (7, False, True)
    assert {path: path.stat().st_mtime_ns for path in Path("data").rglob("*")} == before

    check_table_destination(Path("audit.csv"))
    Path("labels.csv").write_text("file,class\n")
    with pytest.raises(ConflictError, match="not as an audit left it"):
        check_table_destination(Path("labels.csv"))


def test_too_little_data(registry):
    Path("data/red").mkdir(parents=True)
    Path("data/red/a.png").write_text("")
    with pytest.raises(
        InputError, match=r"no image can be read; the first is data/red/a\.png: the file is empty"
    ):
        audit(registry, "tiny", Path("data"), device="cpu")
    save("data/blue/b.png", COLOURS["blue"], np.random.default_rng(0))
    summary = audit(registry, "tiny", Path("data"), device="cpu").summary
    assert (summary.tiny_classes, summary.unreadable) == (["blue", "red"], 1)
    assert "Not judging the labels" in summary.remarks[0]


def test_leave_one_out_equals_refitting_with_scikit_learn():
    random = np.random.default_rng(0)
    features, classes = unit(random.normal(size=(30, 8))), np.repeat([0, 1, 2], [15, 10, 5])
    ridge, rows = LeaveOneOut(features, classes), np.arange(30)
    inputs, targets = np.c_[features, np.ones(30)], np.eye(3)[classes] - 1 / 3
    for row, scores in enumerate(ridge.scores(rows, 0.3)):
        rest = rows != row
        fitted = Ridge(0.3, fit_intercept=False).fit(
            inputs[rest], targets[rest], 10 / np.bincount(classes)[classes[rest]]
        )
        assert scores == pytest.approx(fitted.predict(inputs[[row]])[0])


def test_a_rare_class_is_not_doubted_for_being_rare():
    random = np.random.default_rng(0)
    classes = np.repeat([0, 1], [500, 6])
    features = random.normal(size=(2, 32))[classes] + random.normal(size=(506, 32))
    assert judge_labels(unit(features - features.mean(0)), classes).probability[500:].min() > 0.5


def test_cells_find_the_copies_that_comparing_all_pairs_does(monkeypatch):
    random = np.random.default_rng(0)
    features, sketches = random.normal(size=(1500, 64)), random.integers(0, 256, (1500, 16, 16), np.uint8)
    features[1400:], sketches[1400:] = features[:100] + 0.25 * random.normal(size=(100, 64)), sketches[:100]
    arguments = unit(features), sketches, random.permutation(1500).astype(np.uint64)
    expected = np.r_[np.arange(100), np.full(1300, -1), np.arange(100)]
    assert np.array_equal(copies.group_copies(*arguments), expected)
    monkeypatch.setattr(copies, "_COMPARED_IN_FULL", 100)
    assert np.array_equal(copies.group_copies(*arguments), expected)


@pytest.mark.slow
def test_most_wrong_labels_are_in_the_first_fifth_of_the_list(shared_data, tmp_path):
    from benchmarks.auditing import cifar, wrong_labels
    from benchmarks.common import exported

    listed, *_ = wrong_labels(exported(tmp_path, "resnet18"), "resnet18", cifar(100), seed=0)
    assert listed >= 80
