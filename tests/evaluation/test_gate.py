"""The gate's decision, on answers whose counts are known."""

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score

from cnnreg.registry import Registry
from cnnreg.service.evaluation.gate import Pairing, decide
from cnnreg.service.evaluation.trials import Answers, Trial
from tests.support import register_tiny


@pytest.fixture
def gate(tmp_path):
    """Decides on a row for each class: the images that both get right, fixed, broke, and both get wrong."""

    def run(*rows):
        version = register_tiny(Registry(tmp_path), labels=[f"c{index}" for index in range(len(rows))])
        truth, kind = np.divmod(np.arange(4 * len(rows)).repeat(np.ravel(rows)), 4)
        guesses = [np.where(np.isin(kind, (0, also)), truth, (truth + 1) % len(rows)) for also in (2, 1)]
        answers = [Answers(truth, each[:, None], np.ones(len(truth)), kind, None, 1) for each in guesses]
        found = decide(Pairing(version, version, "data", "center", Trial(list(truth), answers, [], 0, 0)))
        balanced = [found.current_balanced_accuracy, found.candidate_balanced_accuracy]
        assert balanced == pytest.approx([balanced_accuracy_score(truth, each) for each in guesses])
        return found

    return run


COMMON = (14, 3, 1, 2)


@pytest.mark.parametrize(
    "rows",
    [
        [(0, 0, 3, 3), *[COMMON] * 4],
        [(0, 0, 2, 4), *[COMMON] * 4],
        [(2, 0, 21, 17), *[(25, 10, 1, 4)] * 4],
        [(0, 0, 1, 0), (95, 5, 0, 0)],
        [(0, 0, 3, 0), (3, 12, 8, 0)],
    ],
)
def test_a_lost_class_is_refused_whatever_the_total(gate, rows):
    found = gate(*rows)
    assert found.candidate_top1 > found.current_top1
    assert not found.passed
    assert "has lost the class 'c0'" in found.refusal
    assert [each.label for each in found.classes if each.lost] == [found.worst(1)[0].label] == ["c0"]


def test_a_worse_total_is_refused(gate):
    found = gate((90, 2, 3, 5), (90, 2, 2, 6))
    assert (found.passed, "is worse" in found.refusal, "lost" in found.refusal) == (False, True, False)


def test_a_refused_trade_names_both_sides_and_the_way_out(gate):
    found = gate((0, 5, 0, 1), *[(80, 2, 6, 12)] * 4)
    assert found.refusal.endswith(
        "is 2.7 points worse than tiny:1 in top-1, but 13.5 better in balanced accuracy, as in "
        "'c0' (5 of 6 right, up from 0); if you want that trade, move the alias without --gate"
    )


@pytest.mark.parametrize(
    "rows", [[(20, 0, 18, 2), (460, 40, 0, 0)], [*[(0, 0, 2, 8)] * 10, (70, 25, 0, 5)]], ids=["one", "many"]
)
def test_a_common_class_does_not_pay_for_the_fall_of_rare_ones(gate, rows):
    found = gate(*rows)
    assert found.candidate_top1 > found.current_top1
    assert not any(each.lost for each in found.classes)
    fall = found.current_balanced_accuracy - found.candidate_balanced_accuracy
    assert f"{100 * fall:.1f} points worse than tiny:1 in balanced accuracy, as in 'c0'" in found.refusal


@pytest.mark.parametrize("rare", [(4, 0, 1, 1), (950, 0, 30, 20)], ids=["chance", "slight"])
def test_a_doubtful_or_slight_fall_in_balanced_accuracy_passes(gate, rare):
    found = gate(rare, (9000, 100, 0, 900))
    assert found.candidate_balanced_accuracy < found.current_balanced_accuracy
    assert found.passed


@pytest.mark.parametrize("images", [1, 3])
def test_chance_among_many_tiny_classes_loses_none(gate, images):
    rows = np.random.default_rng(0).multinomial(images, [0.55, 0.15, 0.1, 0.2], 1000)
    found = gate((0, 0, images, 0), *rows)
    assert found.passed
    assert found.broke > 30


def test_a_small_holdout_passes_with_what_it_cannot_tell(gate):
    found = gate((0, 0, 1, 0), (5, 2, 1, 2), (7, 1, 1, 1))
    assert found.passed
    overall, by_class = found.warnings
    assert "too small to tell which is better: on 21 images" in overall
    assert by_class.endswith("is lost: 'c0' has 1")


def test_a_large_holdout_passes_in_silence(gate):
    found = gate((900, 30, 25, 45), (20, 3, 4, 3))
    assert (found.passed, found.refusal, found.warnings) == (True, None, [])
