import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from cnnreg import Classifier
from cnnreg.errors import UsageError
from cnnreg.registry.manifest import Grid
from cnnreg.service.inference import views
from cnnreg.service.locating.class_maps import LEVEL, box_around_peak
from cnnreg.service.locating.locator import Locator
from cnnreg.service.locating.scanning import stitch
from tests.locating.support import as_camera_saves, iou, scene
from tests.support import encode, register_tiny

PLACES = {
    "square": ((200, 200), (110, 20, 190, 100)),
    "wide": ((430, 250), (40, 120, 190, 230)),
    "tall": ((250, 430), (130, 260, 240, 400)),
    "across a seam": ((900, 150), (240, 30, 370, 120)),
    "down a strip": ((120, 1100), (10, 900, 90, 1010)),
    "in a corner": ((300, 200), (200, 110, 300, 200)),
}


@pytest.fixture(scope="module")
def spotter(registry):
    with Locator("spotter", registry=registry, device="cpu") as locator:
        yield locator


@pytest.mark.parametrize("orientation", [1, 2, 3, 6, 8])
@pytest.mark.parametrize("place", PLACES)
def test_the_box_lands_on_the_object(spotter, place, orientation):
    size, truth = PLACES[place]
    (record,) = spotter.locate(as_camera_saves(scene(size, ("green", truth)), orientation))
    assert (record.tta, record.boxes[0].label) == ("class-map", "green")
    assert iou(record.boxes[0].box, truth) > 0.8


@pytest.mark.parametrize("place", PLACES)
def test_a_score_map_will_do_where_there_are_no_class_maps(registry, place):
    size, truth = PLACES[place]
    with Locator("windows", registry=registry, device="cpu") as locator:
        (record,) = locator.locate(as_camera_saves(scene(size, ("blue", truth)), 6))
    assert record.boxes[0].label == "blue"
    assert iou(record.boxes[0].box, truth) > 0.45  # blurred by the window, which is half the short side


def test_each_class_has_its_own_box_and_the_classifiers_probability(registry, spotter):
    red, blue = (20, 20, 140, 160), (200, 90, 280, 180)
    image = scene((300, 200), ("red", red), ("blue", blue))
    (record,) = spotter.locate(image, top=2)
    assert [box.label for box in record.boxes] == ["red", "blue"]
    assert min(iou(record.boxes[0].box, red), iou(record.boxes[1].box, blue)) > 0.6
    with Classifier("spotter", registry=registry, tta="dense", device="cpu") as classifier:
        (dense,) = classifier.classify(image, top=2)
    assert [box.probability for box in record.boxes] == pytest.approx(
        [p.probability for p in dense.top], abs=1e-4
    )


def test_a_threshold_drops_the_faint_boxes(spotter):
    (record,) = spotter.locate(scene((90, 60), ("red", (10, 10, 60, 50))), threshold=0.5)
    assert [box.label for box in record.boxes] == ["red"]


def test_a_featureless_image_is_boxed_whole(spotter):
    assert [record.boxes[0].box for record in spotter.locate([scene((1, 1)), scene((64, 1))])] == [
        (0, 0, 1, 1),
        (0, 0, 64, 1),
    ]


def test_a_bad_image_fails_alone(spotter):
    good = encode(scene((50, 50)))
    records = list(spotter.locate([good, b"no image", good[:-30], good]))
    assert [(record.error is None, len(record.boxes)) for record in records] == [
        (True, 3),
        (False, 0),
        (False, 0),
        (True, 3),
    ]


def test_a_search_past_the_limit_is_refused(registry):
    with Locator("spotter", registry=registry, scales=[1024], device="cpu") as locator:
        (record,) = locator.locate(scene((640, 10)))
    assert "too long" in record.error


def test_what_cannot_locate_says_why(registry, spotter):
    register_tiny(registry, "fixed", convolutional=False)
    for reference, scales, message in [
        ("fixed", (), "only one input size"),
        ("spotter+windows", (), "ensemble"),
        ("spotter", [8], "out of range"),
    ]:
        with pytest.raises(UsageError, match=message):
            Locator(reference, registry=registry, scales=scales, device="cpu")
    for options in ({"top": 0}, {"top": 1001}, {"threshold": 1.5}, {"threshold": float("nan")}):
        with pytest.raises(UsageError, match="must be from"):
            spotter.locate([], **options)


@given(st.integers(0, 10**6), st.integers(1, 20), st.integers(1, 20))
def test_the_region_is_scipys_connected_component(seed, rows, columns):
    heat = np.random.default_rng(seed).random((rows, columns)) ** 2
    regions, _ = ndimage.label(heat >= heat.min() + LEVEL * np.ptp(heat))
    down, across = ndimage.find_objects(regions)[regions.flat[heat.argmax()] - 1]
    expected = [across.start / columns, down.start / rows, across.stop / columns, down.stop / rows]
    assert box_around_peak(heat).tolist() == pytest.approx(expected)


@given(st.integers(20, 1200), st.integers(20, 1200))
def test_stitched_cells_keep_their_places_and_leave_no_gap(height, width):
    tiles = views.split_tiles(views.stretched(np.array([(height, width)]), 32, 0)[0], overlap=True)
    # Each cell holds its own y and x on the canvas.
    maps = [
        np.mgrid[top + 2 : top + down - 1 : 4, left + 2 : left + across - 1 : 4]
        for top, left, down, across in tiles[:, views.TOP :]
    ]
    sheet = stitch(tiles, maps, Grid(stride=4, centre=1.5))
    assert (sheet.values.reshape(2, -1).T[:, ::-1] == sheet.points).all()
    for places, side in zip((sheet.ys, sheet.xs), sheet.canvas, strict=True):
        steps = np.diff([0, *places, side])
        assert 0 < steps.min() <= steps.max() < 8
