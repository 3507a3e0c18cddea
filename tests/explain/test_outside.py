"""Score maps and occlusion, on photos whose object lies in a known place."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from cnnreg import Classifier, Registry
from cnnreg.errors import ConflictError, UsageError
from cnnreg.explain.occlusion import occlude
from cnnreg.explain.outside import explain_curves, explain_map, explain_occlusion
from cnnreg.explain.photos import Heat, Photo
from cnnreg.explain.score_maps import score_map
from cnnreg.explain.windows import WindowClassifier, find_class
from cnnreg.registry.manifest import Manifest
from cnnreg.service.inference.cpu import CpuBackend
from cnnreg.service.inference.engine import Engine
from tests.explain.scenes import red_detector, scene
from tests.images.reference import ADOBE_RGB
from tests.support import TINY, encode, picture, register_tiny

SCENES = {
    "wide": ((480, 120), (450, 30), 1),
    "tall": ((120, 400), (90, 20), 1),
    "corner": ((160, 120), (14, 106), 1),
    "turned right": ((300, 120), (30, 90), 6),
    "turned left": ((120, 300), (30, 270), 8),
    "upside down": ((300, 120), (250, 24), 3),
}


@pytest.fixture(params=SCENES)
def photo_and_centre(request, tmp_path):
    size, centre, orientation = SCENES[request.param]
    return Photo.open(scene(tmp_path / "scene.jpg", size, centre, orientation=orientation)), centre


@pytest.mark.parametrize("model", ["pooled", "sliding"])
def test_the_map_peaks_on_the_object(classifier_of, model, photo_and_centre):
    photo, centre = photo_and_centre
    heat = score_map(classifier_of(model), photo, 1)
    assert photo.point(heat.pixels, *heat.highest) == pytest.approx(centre, abs=7)  # of a 24-pixel square


@pytest.mark.parametrize("model", ["pooled", "sliding"])
def test_the_map_is_aligned_to_a_fraction_of_a_pixel(classifier_of, model, tmp_path):
    photo = Photo.open(scene(tmp_path / "scene.png", (120, 80), (71, 36), side=8))
    spread = score_map(classifier_of(model), photo, 1, scale=80).interpolated()
    mass = spread - spread.min()
    centroid = [np.average(axis, weights=mass) for axis in np.indices(mass.shape)]
    assert centroid == pytest.approx([35.5, 70.5], abs=0.2)


def test_a_padded_networks_map_is_centred_on_its_crop(classifier_of):
    heat = score_map(classifier_of("residual"), Photo.open(picture(32, 32)), 0)
    assert heat.xs.tolist() == heat.ys.tolist() == [1.5 + 4 * cell for cell in range(8)]


def test_the_occlusion_minimum_is_on_the_object(classifier_of, photo_and_centre):
    photo, centre = photo_and_centre
    classifier = classifier_of("pooled")
    assert classifier.probabilities(photo).argmax() == 1
    result = occlude(classifier, photo, 1)
    heat = result.probability
    assert photo.point(heat.pixels, *heat.lowest) == pytest.approx(centre, abs=10)
    assert result.top_classes.flat[heat.values.argmin()] == 0
    assert np.mean(result.top_classes == 1) > 0.9


def test_occlusion_equals_classifying_every_covered_photo_in_torch(classifier_of):
    photo, network = Photo.open(picture(64, 32, seed=3)), red_detector(pooled=False)
    heat = occlude(classifier_of("sliding"), photo, 1, side=12, step=8).probability
    expected = np.empty((4, 8))
    for row, column in np.ndindex(expected.shape):
        covered = torch.tensor(np.array(picture(64, 32, seed=3))).permute(2, 0, 1)
        covered[:, max(0, 8 * row - 2) : 8 * row + 10, max(0, 8 * column - 2) : 8 * column + 10] = 128
        windows = torch.stack([covered[:, :, left : left + 32] for left in (0, 16, 32)]) / 255
        expected[row, column] = network(windows).diff().max().detach()
    assert np.ptp(expected) > 0.5
    np.testing.assert_allclose(heat.values, 1 / (1 + np.exp(-expected)), atol=1e-5)


def test_the_findings_are_in_the_pixels_of_the_upright_original(classifier_of, tmp_path):
    photo = Photo.open(scene(tmp_path / "scene.jpg", (900, 300), (810, 90), side=60, orientation=6))
    mapped, occluded = (
        explain(classifier_of("pooled"), photo).facts for explain in (explain_map, explain_occlusion)
    )
    assert mapped["label"] == occluded["label"] == "red"
    assert mapped["peak"] == pytest.approx([810, 90], abs=20)
    assert occluded["minimum"] == pytest.approx([810, 90], abs=20)
    assert occluded["lowest"] < 0.5 < occluded["probability"]


def test_heat_is_level_beyond_its_outer_cells():
    heat = Heat(np.zeros((1, 8, 3), np.uint8), np.array([0.0]), np.array([2.0, 6.0]), np.array([[0, 8.0]]))
    assert heat.interpolated().tolist() == [[0, 0, 0, 2, 4, 6, 8, 8]]
    assert heat.values[heat.nearest_cells()].tolist() == [[0, 0, 0, 0, 0, 8, 8, 8]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"side": 32}, "under 32"), ({"side": 4, "step": 5}, "gaps"), ({"step": 1}, "larger --step")],
)
def test_occlusion_refuses_squares_that_make_no_sense(classifier_of, settings, message):
    with pytest.raises(UsageError, match=message):
        occlude(classifier_of("foreign"), Photo.open(picture(960, 32)), 0, **settings)


def test_a_fixed_size_version_has_no_map_but_is_sent_to_occlusion(classifier_of):
    with pytest.raises(ConflictError, match="use occlusion"):
        explain_map(classifier_of("foreign"), Photo.open(picture()))


def test_classes_go_by_label_synset_or_index(registry):
    usual = registry.resolve("foreign").manifest
    manifest = Manifest(
        network="onnx",
        preprocessing=usual.preprocessing,
        origin=usual.origin,
        labels=("crane", "tiger cat", "crane", "oak"),
        synsets=("n00000001", "n00000002", "n00000003", "n00000004"),
    )
    assert [find_class(manifest, name) for name in ("Tiger_Cat", "n00000003", "0")] == [1, 2, 0]
    with pytest.raises(UsageError, match=r"such as 'crane' \(0\), 'crane' \(2\)$"):
        find_class(manifest, "crane")
    with pytest.raises(UsageError, match=r"such as 'tiger cat' \(1\)$"):
        find_class(manifest, "cat")


def test_curves_are_the_errors_that_training_recorded(registry):
    version = registry.resolve("taught")
    curves = explain_curves([version]).facts["errors"]["taught:1"]
    assert curves["epochs"] == [1, 2]
    record = version.manifest.details["training"]
    assert curves["held_out"][record["epoch"] - 1] == pytest.approx(1 - record["accuracy"])
    with pytest.raises(ConflictError, match="pooled:1 has no training curves"):
        explain_curves([version, registry.resolve("pooled")])


@pytest.mark.parametrize("fit", ["squash", "pad"])
def test_the_probability_is_that_of_the_versions_own_preprocessing(tmp_path, fit):
    steps = replace(TINY, resize=32, fit=fit, fill=(200, 0, 0), interpolation="bicubic", colours="stored")
    version = register_tiny(registry := Registry(tmp_path), preprocessing=steps)
    file = encode(picture(90, 40), "JPEG", icc_profile=ADOBE_RGB)
    with Engine(CpuBackend(1)) as engine:
        (expected,) = Classifier("tiny", registry=registry, engine=engine).scores([file])
        for explain in (explain_map, explain_occlusion):
            facts = explain(WindowClassifier(engine, version, registry.file), Photo.open(file)).facts
            assert (facts["index"], facts["probability"]) == (
                expected.classes[0],
                pytest.approx(expected.scores[0]),
            )
