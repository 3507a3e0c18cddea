"""Rare classes, the printed figure, calibration and unfamiliar images, with --freeze on ResNet-18.

`python -m benchmarks.quality CIFAR`, where CIFAR is an unpacked CIFAR-10, as `test/CLASS/N.jpg`. Features are
computed once, and training's own functions then run on many random draws from them.
"""

import copy
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import onnx
import onnxruntime
import torch
from PIL import Image
from torch import nn

from cnnreg.cli.output import print_table
from cnnreg.converters.export import export_network
from cnnreg.converters.training.assessment import FOLDS, assess_output
from cnnreg.converters.training.features import FeatureSet
from cnnreg.converters.training.frozen import fit_output
from cnnreg.converters.training.recipes import frozen
from cnnreg.converters.training.unfamiliarity import Detector, Distance, add_output, empty_images
from cnnreg.converters.training.weights import blank_output
from cnnreg.converters.training.world import World
from cnnreg.datasets import open_dataset
from cnnreg.registry import Registry
from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service.classifier import Embedder
from cnnreg.service.evaluation.metrics import balanced_accuracy, calibration_error
from tests.support import SHARED_DATA, encode

CPU = World(torch.device("cpu"))
DOGS, BIRDS = range(151, 269), [*range(7, 25), *range(80, 101), *range(127, 147)]  # ImageNet's classes
FIRST_OBJECT = 398  # those before it are animals


def draw(pools, sizes, seed):
    """Training, held-out and fresh features: a fifth of each size is held out, and the rest is fresh."""
    random = np.random.default_rng(seed)
    cut = [
        pool[random.permutation(len(pool))].tensor_split([size - round(size / 5), size])
        for pool, size in zip(pools, sizes, strict=True)
    ]
    return [
        FeatureSet(
            torch.cat(part), torch.arange(len(part)).repeat_interleave(torch.tensor([*map(len, part)]))
        )
        for part in zip(*cut, strict=True)
    ]


def fit(training, held_out, **overrides):
    top = nn.Sequential(blank_output(training.values.shape[1], int(training.classes.max()) + 1))
    blank, recipe = copy.deepcopy(top), frozen(len(training.classes) + len(held_out.classes))
    return fit_output(top, training, held_out, recipe.overridden(overrides), 0, CPU), blank


def assess(training, held_out, empty):
    trainer, blank = fit(training, held_out)
    return trainer, assess_output(
        trainer, blank, training, held_out, empty, np.arange(len(training.classes)) % FOLDS
    )


def rare_class(pools, names, draws):
    rows = []
    for rare, name in enumerate(names):
        found = []
        for seed in range(draws):
            training, held_out, fresh = draw(pools, [8 if at == rare else 100 for at in range(5)], seed)
            for balance in (False, True):
                answers = fit(training, held_out, balance=balance)[0].model(fresh.values).argmax(1)
                right, truth = (answers == fresh.classes).numpy(), fresh.classes.numpy()
                found += [right[truth == rare].mean(), balanced_accuracy(truth, right)]
        rows.append([name, *(f"{each:.0%}" for each in np.reshape(found, (draws, -1)).mean(0))])
    print_table(("CLASS OF 8", "PLAIN RECALL", "PLAIN BALANCED", "RECALL", "BALANCED"), rows)


def printed_figure(pools, empty, draws):
    found = []
    for seed in range(draws):
        training, held_out, fresh = draw(pools, [60] * 5, seed)
        trainer, assessment = assess(training, held_out, empty)
        logits = trainer.model(fresh.values).detach()
        right = (logits.argmax(1) == fresh.classes).numpy()
        figures = trainer.kept.val_accuracy, (assessment.truth == assessment.answers).mean()
        errors = (
            calibration_error((logits / temperature).softmax(1).amax(1).numpy(), right)
            for temperature in (1, assessment.temperature)
        )
        found.append([*(np.array(figures) - right.mean()), *errors])
    names = ("held-out less fresh accuracy", "printed less fresh", "calibration error before", "after")
    rows = zip(names, 100 * np.mean(found, 0), 100 * np.std(found, 0), strict=True)
    print_table(("POINTS", "MEAN", "DEVIATION"), [(name, f"{a:.1f}", f"{b:.1f}") for name, a, b in rows])


def flagged(detector, features):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
        graph (float[n, f] given) => (float[n, f] features) { features = Identity(given) }""")
    add_output(model, detector)
    return (session(model).run(["unfamiliarity"], {"given": features.numpy()})[0] > 1).mean()


def unfamiliar(title, pools, sizes, others, empty, draws):
    found = []
    for seed in range(draws):
        training, held_out, fresh = draw(pools, sizes, seed)
        detector = assess(training, held_out, empty)[1].detector
        found.append([flagged(detector, each) for each in (fresh.values, *others.values())])
    rows = zip(["fresh images", *others], np.mean(found, 0), np.min(found, 0), np.max(found, 0), strict=True)
    print_table(
        (title, "FLAGGED", "LEAST", "MOST"), [[row[0], *(f"{x:.0%}" for x in row[1:])] for row in rows]
    )


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def cost(registry, network, batch, repeats):
    """The added nodes' share of a graph's CPU time, with ten classes. They are timed alone, for precision."""
    version = export_network(registry, network, name=f"{network}-random", untrained=True)
    model, crop = onnx.load(registry.file(version, CLASSIFIER)), version.manifest.preprocessing.crop
    plain, pixels = session(model), {"pixels": np.zeros((batch, crop, crop, 3), np.uint8)}
    (features,) = plain.run(["features"], pixels)
    known = torch.rand(1000, features.shape[1])
    distance = Distance.fit(known, torch.arange(1000) % 10)
    add_output(model, Detector.fit(distance, known, -known[: len(empty_images())], distance(known)))
    added = session(onnx.utils.Extractor(model).extract_model(["features"], ["unfamiliarity"]))
    seconds = []
    for graph, inputs in ((plain, pixels), (added, {"features": features})):
        started = time.process_time()
        for _ in range(repeats):
            graph.run(None, inputs)
        seconds.append((time.process_time() - started) / repeats)
    return network, batch, *(f"{1e6 * each:,.0f}" for each in seconds), f"{seconds[1] / seconds[0]:.2%}"


@click.command(help=__doc__)
@click.argument("cifar", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--draws", default=4, show_default=True, help="Three times as many for the printed figure.")
def main(cifar: Path, draws: int) -> None:
    folders, photos = sorted((cifar / "test").iterdir()), open_dataset(SHARED_DATA / "imagenet").train
    random, labels = np.random.default_rng(1), np.array([int(each.label) for each in photos])
    with tempfile.TemporaryDirectory() as folder:
        registry = Registry(folder)
        with Embedder(export_network(registry, "resnet18"), registry=registry, tta="center") as embedder:

            def embed(images):
                return torch.from_numpy(
                    np.stack([record.features for record in embedder.embed(list(images))])
                )

            pools = [embed(sorted(each.iterdir())[:180]) for each in folders[:5]]
            similar = embed(file for each in folders[5:] for file in sorted(each.iterdir())[:20])
            real, empty = embed(each.read() for each in photos), embed(each.read() for each in empty_images())
            shapes = [(1, 1, 3)] * 10 + [(side, side, 3) for side in range(40, 440, 40)]
            junk = embed(
                encode(Image.fromarray(random.integers(256, size=s, dtype=np.uint8))) for s in shapes
            )
        cases = [("resnet18", 1, 20), ("lenet5", 64, 500), ("lenet5", 1, 5000)]
        print_table(
            ("NETWORK", "BATCH", "µS", "ADDED µS", "SHARE"), [cost(registry, *each) for each in cases]
        )

    empty, junk = FeatureSet(empty, torch.zeros(len(empty))), {"blank": junk[:10], "noise": junk[10:]}
    rare_class(pools, [each.name for each in folders[:5]], draws)
    printed_figure(pools, empty, 3 * draws)
    unfamiliar("CIFAR", pools, [100] * 5, junk | {"photos": real, "other classes": similar}, empty, draws)
    dogs, birds, objects = np.isin(labels, DOGS), np.isin(labels, BIRDS), labels >= FIRST_OBJECT
    others = {"objects": real[objects], "other animals": real[~(dogs | birds | objects)]}
    unfamiliar("DOGS AND BIRDS", [real[dogs], real[birds]], [42, 20], junk | others, empty, 3 * draws)


if __name__ == "__main__":
    main()
