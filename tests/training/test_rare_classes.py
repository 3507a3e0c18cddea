"""A rare class must not vanish unnoticed, in training or at the gate. The slow cases have real photos."""

import json
import tarfile
from typing import NamedTuple

import pytest
from click.testing import CliRunner

from cnnreg.cli.main import cli
from cnnreg.errors import ConflictError
from cnnreg.service.classifier import Classifier
from tests.support import register_tiny
from tests.training.support import black_and_noise, write_shades

CLASSES = ("airplane", "automobile", "bird", "cat", "deer")


def run(*arguments):
    return CliRunner().invoke(cli, [*map(str, arguments), "--device", "cpu"], catch_exceptions=False)


def recall(figures, label):
    return next(each["recall"] for each in figures["classes"] if each["label"] == label)


class Source(NamedTuple):
    parent: str
    write: object  # takes a folder's name and a count for each class


@pytest.fixture(scope="module")
def cifar(shared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar")
    with tarfile.open(shared_data / "cifar10.tar.xz", "r|xz") as archive:
        archive.extractall(folder, (each for each in archive if "test/" in each.name), filter="data")
    return folder / "test"


@pytest.fixture(params=["made-up", pytest.param("real", marks=pytest.mark.slow)])
def source(request, registry, tmp_path, monkeypatch):
    """Images of which no two folders share one, and the version to train from."""
    if request.param == "made-up":
        shades, seeds = dict(zip(CLASSES, (40, 90, 115, 140, 200), strict=True)), iter(range(10))

        def write(name, counts):
            chosen = {label: shades[label] for label in counts}
            return write_shades(tmp_path / name, chosen, counts.values(), next(seeds), spread=13)

        return Source(str(register_tiny(registry)), write)

    monkeypatch.delenv("XDG_CACHE_HOME")  # the usual cache has the published weights
    monkeypatch.setenv("CNNREG_CHECKPOINTS", str(tmp_path / "checkpoints"))
    files = {label: iter(sorted((request.getfixturevalue("cifar") / label).iterdir())) for label in CLASSES}

    def link(name, counts):
        for label, count in counts.items():
            (tmp_path / name / label).mkdir(parents=True)
            for file in (next(files[label]) for _ in range(count)):
                (tmp_path / name / label / file.name).symlink_to(file)
        return tmp_path / name

    return Source("resnet18", link)


def test_a_class_of_8_beside_classes_of_100_is_learnt_and_guarded(registry, source):
    data = source.write("things", dict.fromkeys(CLASSES, 100) | {"bird": 8})
    fresh = source.write("fresh", dict.fromkeys(CLASSES, 20) | {"bird": 40})
    holdout = source.write("holdout", dict.fromkeys(CLASSES, 30) | {"bird": 6})
    trained = run("train", data, "--from", source.parent, "--freeze")
    assert "too few images to tell how well it knows 'bird'" in trained.stderr
    assert recall(json.loads(run("evaluate", "things", fresh, "--json").stdout), "bird") >= 0.35
    if source.parent == "resnet18":  # the made-up classes are themselves nearly blank
        with Classifier("things", registry=registry, for_load=False) as classifier:
            assert [record.unfamiliar for record in classifier.classify(black_and_noise())] == [True, True]

    run("train", data, "--from", source.parent, "--freeze", "--set", "balance=false")
    run("alias", "things@prod", 1)
    with pytest.raises(ConflictError, match="has lost the class 'bird'"):
        run("alias", "things@prod", 2, "--gate", holdout)
    assert registry.resolve("things@prod").number == 1


def test_500_cars_and_5_birds_are_not_reported_as_a_success(registry, source):
    data = source.write("lopsided", {"automobile": 500, "bird": 5})
    fresh = source.write("fresh", {"automobile": 20, "bird": 40})
    done = run("train", data, "--from", source.parent, "--freeze", "--json")
    record = json.loads(done.stdout)
    assert "commonest class would give a top-1 of 99.01%" in done.stderr
    assert "too few images to tell how well it knows 'bird'" in done.stderr
    measured = json.loads(run("evaluate", "lopsided", fresh, "--json").stdout)
    assert recall(measured, "bird") >= 0.35
    assert record["balanced_interval"][0] <= measured["balanced_accuracy"] <= record["balanced_interval"][1]
