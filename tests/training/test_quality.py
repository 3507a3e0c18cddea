"""What a trained version knows of itself, from training through to the served answer."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from msgspec.structs import replace
from scipy.special import softmax
from sklearn.metrics import log_loss

from cnnreg.cli.main import cli
from cnnreg.converters.boxes.run import BoxJob, train_boxes
from cnnreg.converters.convert import load_network, register_network
from cnnreg.converters.quantization import quantize
from cnnreg.converters.runtime import CpuSession
from cnnreg.converters.training.plan import TrainingRequest
from cnnreg.converters.training.run import train
from cnnreg.errors import ConflictError
from cnnreg.registry import Registry
from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service.classifier import Classifier, Embedder
from cnnreg.service.evaluation import evaluate
from cnnreg.service.inference import protocols
from tests.support import encode, picture, register_tiny, run_half_precision, tiny_graph, tiny_weights
from tests.training.support import assert_served_as_trained, black_and_noise, write_shades, write_stripes

QUICK = {"epochs": 6, "batch_size": 8, "rate": 0.01, "hold_out": 0.4}


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("quality")


@pytest.fixture(scope="module")
def registry(place):
    return Registry(place / "registry")


def run(registry, place, data, **fields):
    return train(
        registry, TrainingRequest(data=data, device="cpu", checkpoints=place / "checkpoints", **fields)
    )


@pytest.fixture(scope="module")
def lenet(registry, place):
    return run(registry, place, write_stripes(place / "stripes", count=40), network="lenet5", overrides=QUICK)


@pytest.fixture(scope="module")
def fresh(place):
    return write_stripes(place / "fresh", count=30, seed=9)


def test_empty_images_are_unfamiliar_and_fresh_ones_are_not_under_every_protocol(registry, lenet, fresh):
    files, names = sorted(fresh.glob("*/*")), protocols.suitable(lenet.manifest)
    assert {"center", "ten-crop", "adaptive", "dense"} <= set(names)
    for name in names:
        with Classifier([lenet], registry=registry, tta=name, for_load=False) as classifier:
            records = list(classifier.classify([*black_and_noise(), *files]))
        assert [record.unfamiliar for record in records[:2]] == [True, True], name
        assert np.mean([record.unfamiliar is True for record in records[2:]]) < 0.12, name
        assert records[0].top


def test_evaluate_measures_the_flag(registry, lenet, fresh, tmp_path):
    for number, content in enumerate(black_and_noise()):
        (tmp_path / f"{number}.png").write_bytes(content)
    with Classifier([lenet], registry=registry, for_load=False) as classifier:
        flagged = [record.unfamiliar is True for record in classifier.classify(sorted(fresh.glob("*/*")))]
    (result,) = evaluate(registry, str(lenet), fresh, no_class=tmp_path).results
    assert (result.unfamiliar, result.no_class.images, result.no_class.unfamiliar) == (np.mean(flagged), 2, 1)


def test_the_flag_outlasts_half_precision_and_quantizing(registry, place, lenet, fresh):
    pixels = np.stack([np.asarray(picture(32, 32, seed)) for seed in range(8)])
    graph = registry.file(lenet, CLASSIFIER)
    exact = CpuSession(graph).run({"pixels": pixels})["unfamiliarity"]
    np.testing.assert_allclose(run_half_precision(graph, pixels)[-1], exact, atol=0.02)
    quantize(registry, str(lenet), place / "stripes", min_agreement=0)
    with Classifier("lenet5-int8", registry=registry, for_load=False) as classifier:
        assert [record.unfamiliar for record in classifier.classify(black_and_noise())] == [True, True]


def test_a_pulled_version_keeps_the_flag(registry, lenet, tmp_path):
    for arguments, place in [(["pull", lenet], registry), (["import"], tmp_path / "other")]:
        command = [*arguments, tmp_path / "pulled", "--registry", place]
        CliRunner().invoke(cli, list(map(str, command)), catch_exceptions=False)
    with Classifier("lenet5", registry=tmp_path / "other", for_load=False) as classifier:
        assert [record.unfamiliar for record in classifier.classify(black_and_noise())] == [True, True]


def test_a_version_with_a_box_head_keeps_the_flag(registry, lenet, fresh, tmp_path):
    files = sorted(fresh.glob("*/?.png"))
    rows = "".join(f"{file},{file.parent.name},4,4,30,30\n" for file in files)
    (tmp_path / "boxes.csv").write_text("file,class,x0,y0,x1,y1\n" + rows)
    job = BoxJob(boxes=tmp_path / "boxes.csv", parent=lenet, name="boxed", epochs=1, device="cpu")
    flags = []
    for version in (lenet, train_boxes(registry, job)):
        with Classifier([version], registry=registry, for_load=False) as classifier:
            flags.append([record.unfamiliar for record in classifier.classify([*black_and_noise(), *files])])
    assert flags[0] == flags[1]
    assert flags[1][:2] == [True, True]


def test_the_flag_adds_under_3_percent_to_the_smallest_networks_products(registry, lenet):
    model = onnx.shape_inference.infer_shapes(onnx.load(registry.file(lenet, CLASSIFIER)))
    weights = {each.name: each.dims for each in model.graph.initializer}
    shapes = {each.name: each.type.tensor_type.shape.dim for each in model.graph.value_info}
    products = {True: 0, False: 0}
    for node in model.graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul"):
            places = np.prod([side.dim_value for side in shapes.get(node.output[0], [])[2:]])
            products[node.name.startswith("unfamiliarity.")] += np.prod(weights[node.input[1]]) * places
    assert 0 < products[True] < 0.03 * products[False]


def test_probabilities_come_true_on_fresh_images(registry, place, lenet):
    """A third of the labels are random, so that a model fitted to few images is too sure."""
    data, fresh = (write_stripes(place / f"noisy{seed}", count=100, seed=seed) for seed in (1, 2))
    for folder in (data, fresh):
        for at, file in enumerate(sorted(folder.glob("*/*"))[::3]):
            file.rename(folder / ("across", "down", "slanted")[at % 3] / f"moved{at}.png")
    eager = {"weight_decay": 0, "rate": 1.0, "keep": "last", "epochs": 10}
    version = run(registry, place, data, parent=str(lenet), freeze=True, overrides=eager)
    record, files = version.manifest.details["training"], sorted(fresh.glob("*/*"))
    with Classifier([version], registry=registry, for_load=False) as classifier:
        served = np.stack([each.probabilities for each in classifier.scores(map(Path.read_bytes, files))])
    truth = [version.manifest.labels.index(file.parent.name) for file in files]
    losses = {
        factor: log_loss(truth, softmax(factor * np.log(served, dtype=float), 1))
        for factor in (0.5, 1, 2, record["temperature"])
    }
    assert record["temperature"] > 1.5
    assert min(losses, key=losses.get) == 1
    fresh_accuracy = np.mean(served.argmax(1) == truth)
    assert record["accuracy"] == pytest.approx(fresh_accuracy, abs=0.08)
    assert (record["measured_on"], record["images"]["train"]) == (300, record["cross_validated"])


def test_images_that_the_parent_learnt_are_not_cross_validated(registry, place, lenet):
    version = run(registry, place, place / "stripes", parent=str(lenet), freeze=True, name="again")
    record = version.manifest.details["training"]
    assert record["measured_on"] == lenet.manifest.details["training"]["images"]["held_out"]


def tinted(folder, count=12):
    return write_shades(folder, {"dark": 60, "light": 190}, [count] * 2, seed=0)


def register_graph(registry, place, name, outputs, labels):
    model, manifest = tiny_graph(tiny_weights(), False), register_tiny(registry).manifest
    kept = [each for each in model.graph.output if each.name in outputs]
    del model.graph.output[:]
    model.graph.output.extend(kept)
    onnx.save(model, place / CLASSIFIER)
    steps = replace(manifest.preprocessing, fit="pad", resize=32, interpolation="bicubic")
    manifest = replace(manifest, labels=labels, preprocessing=steps, scales=(), score_grid=None)
    return registry.register(name, manifest, {CLASSIFIER: place / CLASSIFIER})


@pytest.mark.parametrize(
    "kind", ["backbone", "classifier", pytest.param("quantized", marks=pytest.mark.slow)]
)
def test_freezing_needs_only_features_and_no_networks_name(registry, place, kind):
    data, parent = tinted(place / f"on-{kind}"), register_tiny(registry)
    if kind == "backbone":
        parent = register_graph(registry, place, "backbone", ["features"], ())
    elif kind == "quantized":
        quantize(registry, str(parent), data, min_agreement=0)
        parent = registry.resolve("tiny-int8")
    options = ["--freeze", "--note", "why", "--checkpoints", place / "checkpoints", "--registry", registry]
    done = CliRunner().invoke(cli, ["train", str(data), "--from", str(parent), *map(str, options)])
    assert done.stdout == f"on-{kind}:1\n", done.exception
    assert "Expect 100.00% (86.2-100.0) right" in done.stderr

    child = registry.resolve(f"on-{kind}")
    assert (child.manifest.labels, registry.summary(child).note) == (("dark", "light"), "why")
    assert child.manifest.preprocessing == parent.manifest.preprocessing
    assert_served_as_trained(registry, child, data)
    grandchild = run(registry, place, data, parent=str(child), freeze=True, seed=1)
    assert_served_as_trained(registry, grandchild, data)
    features = []
    for version in (parent, grandchild):
        with Embedder(version, registry=registry, tta="center", for_load=False) as embedder:
            features += [record.features for record in embedder.embed([encode(picture())])]
    np.testing.assert_allclose(*features, rtol=1e-5)


def test_a_version_without_features_is_refused(registry, place):
    parent = register_graph(registry, place, "plain", ["logits"], tuple("abcdefg"))
    with pytest.raises(ConflictError, match="nor features"):
        run(registry, place, tinted(place / "refused", 2), parent=str(parent), freeze=True)


@pytest.mark.parametrize("fit", ["squash", "pad"])
def test_fine_tuning_keeps_the_parents_own_preprocessing(registry, place, lenet, fit):
    steps = replace(lenet.manifest.preprocessing, fit=fit, interpolation="bicubic", colours="stored")
    manifest = replace(lenet.manifest, preprocessing=steps, fingerprint=None)
    parent = register_network(registry, fit, load_network(registry, lenet), manifest)
    data, overrides = write_stripes(place / f"{fit}-data", seed=3), {"epochs": 2, "crops": "area"}
    child = run(registry, place, data, parent=str(parent), overrides=overrides)
    assert child.manifest.preprocessing == parent.manifest.preprocessing
    assert_served_as_trained(registry, child, data)
