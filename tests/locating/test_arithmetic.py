"""Overlap, targets, merging, losses and metrics, against cases worked by hand and other libraries."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from cnnreg.converters.boxes.feature_cache import targets
from cnnreg.converters.boxes.fitting import FEWEST_NEGATIVES, class_loss
from cnnreg.records import Box
from cnnreg.service.inference.views import Size
from cnnreg.service.locating.boxes import Found, overlap
from cnnreg.service.locating.head import from_extents
from cnnreg.service.locating.merging import merge, regressed_boxes, without_rivals
from cnnreg.service.locating.metrics import ImageBoxes, average_precisions
from cnnreg.service.locating.scanning import Sheet

A, B = (0, 0, 10, 10), (20, 20, 30, 30)
POINTS = np.mgrid[2:64:4, 2:64:4].reshape(2, -1).T.astype(float)
corners = st.floats(0, 30)
boxes = st.builds(lambda x, y, w, h: (x, y, x + w + 0.5, y + h + 0.5), corners, corners, corners, corners)


@given(boxes, st.lists(boxes, min_size=1))
def test_overlap_is_torchvisions(box, others):
    expected = box_iou(torch.tensor([box]).double(), torch.tensor(others).double())[0]
    assert overlap(np.array(box), np.array(others)) == pytest.approx(expected.numpy(), abs=1e-4)


@given(boxes)
def test_every_box_has_cells_and_each_of_them_gives_it_back(box):
    objects, extents = targets(POINTS, 4, [6], np.array([box]))
    assert set(objects) == {0, 7}
    for decoded in from_extents(extents, POINTS, 4)[objects == 7]:
        assert decoded == pytest.approx(box, abs=1e-6)


def test_a_small_object_keeps_its_cells_inside_a_large_one():
    objects, _ = targets(POINTS, 4, [0, 1], np.array([(16.0, 16, 24, 24), (0, 0, 40, 40)]))
    assert np.bincount(objects).tolist() == [256 - 100, 4, 96]


def test_many_faint_votes_outweigh_one_strong_one():
    votes = np.array([A, (1, 0, 11, 10), (2, 0, 12, 10), B], float)
    (lone, lone_total), (group, group_total) = merge(votes, np.array([0.5, 0.25, 0.25, 0.9]), most=5)
    assert (lone.tolist(), lone_total) == (list(B), 0.9)
    assert (group.tolist(), group_total) == ([0.75, 0, 10.75, 10], 1.0)


@given(st.lists(st.tuples(boxes, st.floats(0, 1)), min_size=1))
def test_merging_loses_no_confidence(votes):
    places, weights = map(np.array, zip(*votes, strict=True))
    assert sum(total for _, total in merge(places, weights, len(votes))) == pytest.approx(weights.sum())


def test_asking_for_many_guesses_merges_few_boxes_for_each_runner_up():
    places = 2.0 + 4 * np.arange(8)
    scan = {  # each of the 64 cells gives a box of its own, and class 0 is the best
        name: [Sheet(np.tile(np.float32(values)[:, None, None], (8, 8)), places, places, Size(32, 32), 4)]
        for name, values in {"score_map": -np.arange(40) / 9, "objects": [0, 0], "extents": [0] * 4}.items()
    }
    counts = np.bincount([found.label for found in regressed_boxes(scan, 40)])
    assert counts.tolist() == [40, 20, 13, 10, 8, 6] + [5] * 34


def test_an_object_keeps_its_best_class_and_the_objects_inside_it():
    places = [A, (0, 0, 10, 9), (0, 0, 10, 5), B]
    ranked = [Found(label, 0.5, np.array(box, float)) for label, box in enumerate(places)]
    assert [found.label for found in without_rivals(ranked)] == [0, 2, 3]


def test_only_the_hardest_background_cells_are_learnt_from():
    logits = torch.zeros(1, 2, 10, 10)
    logits[0, 1] = torch.linspace(-5, 5, 100).view(10, 10)
    class_loss(logits.requires_grad_(), torch.zeros(1, 10, 10).long()).backward()
    assert logits.grad[0, 1].flatten().nonzero().flatten().tolist() == list(
        range(100 - FEWEST_NEGATIVES, 100)
    )


def trial(objects, found):
    truth = np.array([box for _, box in objects], float).reshape(-1, 4)
    return ImageBoxes(
        [label for label, _ in objects], truth, [Box(label, "", p, box) for label, p, box in found]
    )


def test_a_guess_needs_the_class_and_half_the_union():
    guesses = [(1, 0.9, A), (0, 0.8, (0, 0, 10, 4.9)), (0, 0.7, B), (0, 0.6, (0, 0, 10, 5))]
    assert [trial([(0, A), (1, B)], guesses).located(count) for count in (1, 2, 3, 4)] == [False] * 3 + [True]


def test_average_precision_by_hand():
    trials = [
        trial([(0, A), (0, B)], [(0, 0.9, A), (0, 0.8, A), (0, 0.5, B)]),  # right, a repeat, right
        trial([], [(0, 0.7, A), (2, 0.7, A)]),  # false, and of a class that has no objects
        trial([(0, A), (0, B), (1, A)], [(0, 0.4, A)]),  # right; one of each class is missed
    ]
    # Precision at the three right boxes is 1, 2/4 and 3/5, and the second rises to the third.
    assert average_precisions(trials) == {0: pytest.approx(math.fsum([1, 0.6, 0.6]) / 4), 1: 0}


def test_the_order_of_images_cannot_break_a_tie():
    trials = [trial([(0, A)], [(0, 1.0, A)]), trial([], [(0, 1.0, A)])]
    assert average_precisions(trials) == average_precisions(trials[::-1]) == {0: 0.5}
