"""Balancing, the printed figure, calibration and unfamiliarity, on made-up features."""

import numpy as np
import onnx
import onnx.reference.op_run
import pytest
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.covariance import EmpiricalCovariance
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.preprocessing import normalize
from torch import nn

from cnnreg.converters.runtime import CpuSession
from cnnreg.converters.training.assessment import assign_folds, unbiased_answers
from cnnreg.converters.training.calibration import fit_temperature
from cnnreg.converters.training.examples import Examples
from cnnreg.converters.training.features import FeatureSet
from cnnreg.converters.training.frozen import fit_output
from cnnreg.converters.training.recipes import frozen
from cnnreg.converters.training.unfamiliarity import Detector, Distance, add_output, fit_threshold
from cnnreg.converters.training.weights import blank_output
from cnnreg.converters.training.world import World

WIDTH = 64


def clusters(sizes, seed, apart=0.3):
    """Classes that overlap, with a few strong directions of noise."""
    fixed, random = np.random.default_rng(0), np.random.default_rng(seed)
    centres, mixing = 3 + apart * fixed.normal(size=(len(sizes), WIDTH)), fixed.normal(size=(4, WIDTH)) / 2
    classes = np.arange(len(sizes)).repeat(sizes)
    noise = random.normal(size=(len(classes), WIDTH)) + random.normal(size=(len(classes), 4)) @ mixing
    return FeatureSet(torch.tensor(centres[classes] + noise).float(), torch.tensor(classes))


def test_balancing_brings_a_rare_class_level():
    fresh, recalls = clusters([300] * 3, 3), {}
    for balance in (False, True):
        top, recipe = nn.Sequential(blank_output(WIDTH, 3)), frozen(208).overridden({"balance": balance})
        parts = clusters([80, 80, 6], 1), clusters([20, 20, 2], 2)
        fit_output(top, *parts, recipe, 0, World(torch.device("cpu")))
        recalls[balance] = recall_score(fresh.classes, top(fresh.values).argmax(1), average=None)
    assert recalls[False][2] < 0.5 < 0.65 < recalls[True].min()
    assert recalls[True].mean() > recalls[False].mean() + 0.05


def test_choosing_the_best_of_equal_epochs_does_not_raise_the_figure():
    random, truth, best, printed = np.random.default_rng(0), np.arange(60) % 5, [], []
    for _ in range(60):
        by_epoch = np.where(random.random((20, 60)) < 0.74, truth, (truth + 1) % 5)
        best.append((by_epoch == truth).mean(1).max())
        printed.append((unbiased_answers(list(by_epoch), truth) == truth).mean())
    assert np.mean(best) > 0.82
    assert np.mean(printed) == pytest.approx(0.74, abs=0.025)

    by_epoch[7] = truth
    assert (unbiased_answers(list(by_epoch), truth) == truth).all()


def test_folds_keep_copies_together_and_every_class_in_training():
    classes, digests = np.array([0] * 11 + [1, 1, 2, 2]), np.array([*range(10), 3, 20, 21, 30, 30])
    folds = assign_folds(Examples([], classes, digests, None, None))
    assert np.bincount(folds[:10]).tolist() == [2] * 5
    assert folds[10] == folds[3]
    assert folds[11] != folds[12]
    assert folds[13:].tolist() == [-1, -1]


def test_the_temperature_is_scikit_learns():
    training, fresh = clusters([40] * 3, 1), clusters([1000] * 3, 2)
    model = LogisticRegression(max_iter=1000).fit(training.values, training.classes)
    reference = CalibratedClassifierCV(FrozenEstimator(model), method="temperature")
    expected = reference.fit(fresh.values, fresh.classes).predict_proba(fresh.values)
    logits = torch.tensor(model.decision_function(fresh.values))
    temperature = fit_temperature(logits, fresh.classes)
    assert temperature > 1.2
    np.testing.assert_allclose((logits / temperature).softmax(1), expected, atol=0.005)


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits = torch.tensor([[2.0, 0.0]] * 8)
    calibrated = (logits / fit_temperature(logits, torch.zeros(8, dtype=torch.long))).softmax(1)
    assert calibrated[0, 0] == pytest.approx(0.9, abs=1e-3)


def test_the_distance_is_mahalanobiss_among_unit_vectors():
    training, fresh = clusters([3000] * 3, 1), clusters([100] * 3, 2)
    units, classes = normalize(training.values.double()), training.classes.numpy()
    centres = np.stack([units[classes == each].mean(0) for each in range(3)])
    covariance = EmpiricalCovariance(assume_centered=True).fit(units - centres[classes])
    squares = [covariance.mahalanobis(normalize(fresh.values) - centre) for centre in centres]
    found = Distance.fit(training.values, training.classes)(fresh.values)
    assert np.corrcoef(found, np.sqrt(np.min(squares, 0)))[0, 1] > 0.95


@pytest.mark.parametrize("count", [19, 100, 1000])
def test_the_threshold_keeps_95_in_100_fresh_images(count):
    thresholds = [fit_threshold(each) for each in torch.rand(500, count, generator=torch.manual_seed(0))]
    assert np.mean(thresholds) == pytest.approx(0.95, abs=0.006)


def unfamiliarity(detector, features, opset):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": {opset}]>
        graph (float[n, {WIDTH}] given) => (float[n, {WIDTH}] features) {{ features = Identity(given) }}""")
    add_output(model, detector)
    onnx.checker.check_model(model, full_check=True)
    return CpuSession(model.SerializeToString()).run({"given": features.numpy()})["unfamiliarity"][
        :, 0
    ], model


@pytest.mark.parametrize("opset", [13, 17, 21])
def test_the_graph_gives_the_distance_and_knows_empty_images(opset):
    training, fresh = clusters([200] * 3, 1), clusters([200] * 3, 2)
    distance = Distance.fit(training.values, training.classes)
    distances = distance(fresh.values)
    odd = clusters([200] * 3, 3)  # they lie as near to a class as its own images do
    empty = odd.values[distance(odd.values) < distances.median()][:1]
    common = training.values[:1]  # as where a class is "blank page"
    known = torch.cat([training.values, common.expand(10, -1)])
    detector = Detector.fit(distance, known, torch.cat([empty, common]), distances)
    assert len(detector.borders) == 1

    found, _ = unfamiliarity(detector, torch.cat([empty, torch.zeros(1, WIDTH), fresh.values]), opset)
    assert (found[:2] > 1).all()
    np.testing.assert_allclose(found[2:], distances / detector.threshold, rtol=1e-4)


@pytest.mark.parametrize(("apart", "scale"), [(0.3, 1000), (100, 1), (0.3, 0.01)])
def test_half_precision_changes_it_little(apart, scale):
    """ONNX's reference evaluator rounds after every node, where ONNX Runtime on a CPU would not."""
    training, fresh = (clusters([200] * 3, seed, apart) for seed in (1, 2))
    known, features = scale * training.values, scale * fresh.values
    distance = Distance.fit(known, training.classes)
    detector = Detector.fit(distance, known, -known[:1], distance(features))
    exact, model = unfamiliarity(detector, features, 17)

    class ReduceL2(onnx.reference.op_run.OpRun):  # cuDNN sums in single precision
        def _run(self, rows, **_):
            return (np.linalg.norm(rows.astype(np.float32), axis=1, keepdims=True).astype(rows.dtype),)

    for each in model.graph.initializer:
        each.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(each).astype("f2"), each.name))
    evaluator = onnx.reference.ReferenceEvaluator(model, new_ops=[ReduceL2])
    (rounded,) = evaluator.run(["unfamiliarity"], {"given": features.half().numpy()})
    assert rounded.dtype == np.float16
    np.testing.assert_allclose(rounded[:, 0], exact, atol=0.01)
