"""Tuning, against what the engine then really answers, and its statistics against SciPy's."""

import json
import random
from dataclasses import replace
from itertools import compress

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats

from cnnreg import Classifier, Registry
from cnnreg.cli.commands.tune import tune as command
from cnnreg.errors import InputError, UsageError
from cnnreg.service.inference import protocols
from cnnreg.service.inference.cpu import CpuBackend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.inference.voting import VotingModel
from cnnreg.service.tuning import fitting, tune
from cnnreg.service.tuning.traces import Traces, trace
from tests.support import LABELS, encode, picture, register_tiny

PHOTOS = [encode(picture(40 + seed % 70, 40, seed)) for seed in range(200)]


@pytest.fixture
def registry(tmp_path):
    register_tiny(registry := Registry(tmp_path / "registry"))
    return registry


def save(folder, photos, labels=None):
    for place, photo in enumerate(photos):
        (path := folder / (labels[place] if labels else "") / f"{place:03}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(photo)
    return folder


def answers(registry, tta, model="tiny"):
    with Classifier(model, registry=registry, tta=tta, device="cpu") as classifier:
        return np.array([(each.classes[0], each.views) for each in classifier.scores(PHOTOS)]).T


def run(tmp_path, *words):
    words = ["tiny", *words, "--registry", tmp_path / "registry", "--device", "cpu"]
    return CliRunner().invoke(command, list(map(str, words)), standalone_mode=False, catch_exceptions=False)


@pytest.mark.parametrize("name", ["adaptive", "adaptive-multi-scale"])
def test_a_replayed_trace_is_what_the_engine_answers(registry, name):
    version = registry.resolve("tiny")
    with Engine(CpuBackend(1)) as engine:
        model = VotingModel(engine, version, registry.file, protocols.choose(name, version.manifest))
        traces = Traces.join(trace(engine, model, PHOTOS))
    full = answers(registry, model.protocol.full)
    assert np.array_equal(traces.in_full()[:2], full)
    for threshold in (0, 0.1, 0.7):
        found = answers(registry, name, [replace(version, thresholds={name: threshold})])
        assert np.array_equal(traces.stopped(threshold)[:2], found)
        assert (found[0] == full[0])[traces.safe_thresholds() <= threshold].all()
    highest = traces.safe_thresholds().max()
    assert (traces.stopped(highest - 1e-9).classes != full[0]).sum() == 1


def test_a_fitted_threshold_keeps_its_promise_95_times_in_100():
    # Where safe thresholds are uniform, a threshold is also the share of new images that agree.
    generator = np.random.default_rng(0)
    fitted = [fitting.fit_threshold(generator.uniform(size=300), 0.95, usual=1) for _ in range(200)]
    assert 0.93 <= np.mean(np.array(fitted) >= 0.95) < 1


def test_too_few_images_can_raise_a_threshold_but_not_lower_it():
    assert fitting.images_needed(0.995) == 598
    assert [fitting.fit_threshold(np.full(count, 0.2), 0.995, 0.6) for count in (597, 598)] == [0.6, 0.2]
    assert fitting.fit_threshold(np.array([0.1, 0.8001]), 0.995, 0.6) == 0.801


@pytest.mark.parametrize(("agreed", "count"), [(1, 20), (497, 500), (1500, 1500)])
def test_the_bound_is_clopper_and_pearsons(agreed, count):
    assert fitting.lower_bound(agreed, count) == pytest.approx(
        stats.beta.ppf(0.05, agreed, count - agreed + 1), abs=1e-5
    )


def test_tuning_needs_no_labels_and_the_version_then_keeps_its_promise(registry, tmp_path):
    before, folder = answers(registry, "adaptive"), save(tmp_path / "photos", [*PHOTOS, *PHOTOS[:9], b"text"])
    done = run(tmp_path, folder, "--agreement", "90%", "--json")
    result = json.loads(done.stdout)
    rows = {each["tta"]: each for each in result["protocols"]}
    assert (done.return_value, result["fitted_images"], result["checked_images"]) == (3, 150, 50)
    assert "209.png: not an image" in done.stderr
    assert registry.resolve("tiny").thresholds == result["thresholds"]
    assert [each["level"] for each in result["quickest"]] == ["ten-crop", "dense", "multi-scale"]
    classes, views = answers(registry, "adaptive")
    assert rows["adaptive"]["views"] == pytest.approx(views.mean())
    full = answers(registry, "ten-crop")[0]
    assert (
        (before[0] == full).mean() < 0.9 <= rows["adaptive"]["fit"]["bound"] <= (classes == full).mean() < 1
    )


def test_labels_add_accuracy_and_a_dry_run_changes_nothing(registry, tmp_path):
    labels = [LABELS[each] for each in answers(registry, "ten-crop")[0]]
    done = run(tmp_path, save(tmp_path / "photos", PHOTOS[:40], labels), "--tta", "ten-crop", "--dry-run")
    assert next(line for line in done.stdout.splitlines() if line.startswith("ten-crop")).endswith("100.00%")
    assert "The quickest way to each accuracy" in done.stdout
    assert "top class, for 90.5% of images or more" in done.stdout  # 0.05 ** (1 / 30)
    assert "it takes 798 images" in done.stderr
    assert registry.resolve("tiny").thresholds == {}


def test_a_threshold_that_fails_its_check_is_fitted_again(registry, tmp_path):
    """The images that fall to the check are all ones that the usual threshold gets wrong."""
    classes, views = answers(registry, "adaptive")
    agree = classes == answers(registry, "ten-crop")[0]
    photos, hard = list(compress(PHOTOS, agree & (views == 1)))[:24], compress(PHOTOS, ~agree)
    for place in random.Random(0).sample(range(24), 24)[18:]:
        photos[place] = next(hard)
    save(tmp_path / "photos", photos)
    result = tune(
        registry, registry.resolve("tiny"), tmp_path / "photos", ["adaptive"], agreement=0.9, device="cpu"
    )
    (fit,) = (each.fit for each in result.protocols if each.fit)
    assert fit.refitted
    assert fit.agreement < 0.5 < fit.threshold


@pytest.mark.parametrize(
    ("tta", "count", "error", "message"),
    [
        (["center"], 30, UsageError, "center has no threshold"),
        (["vgg-150"], 30, UsageError, "about 224 pixels"),
        ([], 19, InputError, "at least 20 different images, and 19 can be used"),
    ],
)
def test_what_cannot_be_tuned_says_why(registry, tmp_path, tta, count, error, message):
    with pytest.raises(error, match=message):
        tune(registry, registry.resolve("tiny"), save(tmp_path / "photos", PHOTOS[:count]), tta, device="cpu")


def test_too_few_images_do_not_undo_an_earlier_tuning(registry, tmp_path):
    registry.attach(registry.resolve("tiny"), "tuning", {"thresholds": {"adaptive": 0.987}})
    run(tmp_path, save(tmp_path / "photos", PHOTOS[:20]), "--tta", "adaptive")
    assert registry.resolve("tiny").thresholds == {"adaptive": 0.987}
