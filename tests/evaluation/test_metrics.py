"""Each figure against scikit-learn's."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve
from sklearn.dummy import DummyClassifier

from cnnreg.service.evaluation import metrics


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
@pytest.mark.parametrize(("classes", "images"), [(2, 505), (5, 60), (300, 200)])
def test_figures_by_class(classes, images):
    random = np.random.default_rng(classes)
    truth = random.choice(classes, images, p=random.dirichlet(np.ones(classes)))
    answers = np.where(random.random(images) < 0.7, truth, random.integers(classes, size=images))
    found = metrics.by_class(truth, answers, [f"class {index}" for index in range(classes)])

    expected = reference.precision_recall_fscore_support(truth, answers, average=None, zero_division=np.nan)
    for name, values in zip(("precision", "recall", None, "images"), expected, strict=True):
        if name:
            np.testing.assert_allclose(np.array([getattr(c, name) for c in found.classes], float), values)
    assert found.matrix() == reference.confusion_matrix(truth, answers).tolist()
    assert found.balanced_accuracy == pytest.approx(reference.balanced_accuracy_score(truth, answers))
    assert found.majority == DummyClassifier().fit(truth, truth).score(truth, truth)
    assert found.worst(1)[0].recall == np.nanmin(expected[1])
    for each in found.classes:
        for bounds, count in [(each.recall_interval, each.images), (each.precision_interval, each.predicted)]:
            wilson = binomtest(each.right, count).proportion_ci(method="wilson") if count else None
            assert bounds == pytest.approx(wilson, abs=1e-6)


def test_calibration_error_and_coverage():
    random = np.random.default_rng(0)
    confidence = np.append(random.uniform(0.2, 0.98, 500), 0.5).astype(np.float32)
    right = random.random(len(confidence)) < 0.3 + 0.5 * confidence
    accuracy, stated = calibration_curve(right, confidence, n_bins=15, strategy="uniform")
    sizes = np.histogram(confidence, 15, (0, 1))[0]
    expected = np.average(np.abs(accuracy - stated), weights=sizes[sizes > 0])
    assert metrics.calibration_error(confidence, right) == pytest.approx(expected)

    *rows, last = metrics.coverage(confidence, right)
    for row in rows:
        accepted = confidence >= row.threshold
        assert row.coverage == accepted.mean()
        assert row.accuracy == pytest.approx(reference.precision_score(right, accepted))
    assert (last.threshold, last.coverage, last.accuracy) == (0.99, 0, None)
