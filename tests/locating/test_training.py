"""Box heads trained for real, on a random backbone that is enough to tell colours apart."""

import csv

import numpy as np
import pytest
import torch

from cnnreg import Classifier, Client
from cnnreg.converters.boxes.network import Backbone
from cnnreg.converters.boxes.run import BoxJob, train_boxes
from cnnreg.converters.catalogue import CATALOGUE
from cnnreg.converters.export import export_network
from cnnreg.converters.networks import build
from cnnreg.errors import ConflictError, InputError
from cnnreg.registry import Registry
from cnnreg.service.locating.evaluation import evaluate_boxes
from cnnreg.service.locating.locator import Locator
from tests.locating.support import as_camera_saves, iou, scene
from tests.serving import Server
from tests.support import cnnreg, json_lines, register_tiny

# LeNet sees grey, in which these two differ.
CLASSES = ("green", "blue")


def write_scenes(folder, count, seed, most, name=lambda colour: colour):
    """Wide, with up to `most` blocks, and stored on their sides as a camera would."""
    random, rows = np.random.default_rng(seed), [("file", "class", "x0", "y0", "x1", "y1")]
    for number in range(count):
        objects, file = [], f"{seed}-{number}.jpg"
        for half in random.permutation(2)[: 1 if most == 1 else number % 3]:
            size = random.integers(30, 56, 2)
            corner = random.integers(0, (64, 96) - size) + np.array([64 * half, 0])
            objects.append((CLASSES[random.integers(2)], (*corner.tolist(), *(corner + size).tolist())))
        image = scene((128, 96), *objects)
        image.putpixel((number, seed), (0, 0, 0))  # or the empty scenes would be copies of each other
        (folder / file).write_bytes(as_camera_saves(image, 6))
        rows += [(file, name(colour), *box) for colour, box in objects] or [(file,)]
    with (path := folder / f"{seed}.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("boxes")


@pytest.fixture(scope="module")
def registry(folder):
    return Registry(folder / "registry")


@pytest.fixture(scope="module")
def parent(registry):
    return export_network(registry, "lenet5", untrained=True)


@pytest.fixture(scope="module")
def detector_job(folder, parent):
    return BoxJob(
        boxes=write_scenes(folder, 90, 0, most=2), parent=parent, detect=True, epochs=10, device="cpu"
    )


@pytest.fixture(scope="module")
def detector(registry, detector_job):
    return train_boxes(registry, detector_job)


@pytest.fixture(scope="module")
def regressor(registry, folder, parent):
    boxes = write_scenes(folder, 80, 1, most=1, name=lambda _: parent.manifest.labels[0])
    options = ("--from", parent, "--epochs", 10, "--name", "regressor", "--device", "cpu")
    return registry.resolve(
        cnnreg("train", "--boxes", boxes, *options, "--registry", registry).stdout.strip()
    )


@pytest.mark.parametrize(
    ("size", "truth", "orientation"),
    [
        ((256, 192), (130, 20, 230, 100), 1),
        ((192, 256), (20, 140, 110, 240), 8),
        ((768, 192), (340, 80, 430, 170), 6),  # on the seam between two tiles
    ],
)
def test_a_trained_box_lands_on_the_object(registry, regressor, detector, size, truth, orientation):
    image = as_camera_saves(scene(size, ("green", truth)), orientation)
    for version, method in ((regressor, "regressor"), (detector, "detector")):
        with Locator(version, registry=registry, device="cpu") as locator:
            (record,) = locator.locate(image)
        assert (record.tta, record.untrained) == (method, True)
        assert iou(record.boxes[0].box, truth) > 0.65
    assert [box.label for box in record.boxes] == ["green"]


def test_a_served_detector_finds_several_objects_or_none(registry, detector):
    objects = [("blue", (5, 10, 45, 50)), ("green", (70, 40, 120, 85)), ("blue", (140, 5, 185, 45))]
    with Server(str(registry)) as server, Client(server.address) as client:
        several, none = client.locate(str(detector), [scene((192, 96), *objects), scene((128, 96))])
    for box, (label, truth) in zip(sorted(several.boxes, key=lambda box: box.box), objects, strict=True):
        assert box.label == label
        assert iou(box.box, truth) > 0.6
    assert (none.boxes, none.error) == ([], None)


def test_a_box_version_classifies_as_its_parent_does(registry, parent, detector):
    assert (detector.name, detector.manifest.origin.parent) == (parent.name, str(parent))
    records = []
    for version in (parent, detector):
        with Classifier([version], registry=registry, device="cpu") as classifier:
            records += classifier.classify(scene((50, 40), ("green", (5, 5, 30, 30))))
    assert records[0].top == records[1].top != []


def test_the_same_run_gives_the_same_version_even_from_its_own_result(registry, detector_job, detector):
    assert train_boxes(registry, BoxJob(**vars(detector_job) | {"parent": detector})) == detector


def test_evaluate_leaves_out_what_was_trained_on_and_attaches_its_result(
    registry, folder, detector_job, detector
):
    with pytest.raises(InputError, match="was trained on"):
        evaluate_boxes(registry, detector, detector_job.boxes, device="cpu")
    mixed = write_scenes(folder, 30, 2, most=2)
    mixed.write_text(mixed.read_text() + "0-1.jpg,blue,1,1,9,9\nlost.jpg,blue,1,1,9,9\n")
    done = cnnreg("evaluate", detector, "--boxes", mixed, "--json", "--registry", registry, expect=3)
    (result,) = json_lines(done.stdout)
    assert [result[key] for key in ("images", "objects", "trained_on", "unreadable")] == [30, 30, 1, 1]
    assert result["map"] > 0.9
    assert result["top5_error"] <= result["top1_error"] < 0.1
    assert registry.attachments(detector)[-1].result == result


def test_what_cannot_be_trained_says_why(registry, parent, detector_job):
    with pytest.raises(InputError, match=r"classes that the model lacks.*--detect"):
        train_boxes(registry, BoxJob(boxes=detector_job.boxes, parent=parent))
    for name, convolutional, message in [
        ("fixed", False, "one input size"),
        ("onnx", True, "no torch weights"),
    ]:
        version = register_tiny(registry, name, convolutional=convolutional)
        with pytest.raises(ConflictError, match=message):
            train_boxes(registry, BoxJob(boxes=detector_job.boxes, parent=version, detect=True))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --boxes b.csv", "add --from"),
        ("train --boxes b.csv --from lenet5 --rate 1", "--rate"),
        ("train lenet5 data --detect", "needs --boxes"),
        ("train", "give NETWORK and DATA"),
        ("evaluate lenet5 b.csv --boxes --tta dense", "--tta"),
    ],
)
def test_options_that_do_not_go_together(arguments, message):
    assert message in cnnreg(*arguments.split(), expect=2).stderr


@pytest.mark.parametrize(
    "name", {entry.family + entry.data_set: name for name, entry in CATALOGUE.items()}.values()
)
def test_every_family_is_cut_at_its_last_map_of_features(name):
    crop = CATALOGUE[name].preprocessing.crop
    with torch.device("meta"):
        backbone = Backbone.of(build(name, 7, CATALOGUE[name].options({})).eval(), crop)
    features = backbone.features
    assert features.side > 1
    assert features.channels != 7
    assert [*backbone.trunk, *backbone.top] == list(backbone.form.layers)
    assert features.stride == backbone.form.score_grid.stride
