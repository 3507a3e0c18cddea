"""How well `locate` finds boxes: python -m benchmarks.locating {photos,scenes} [--quick]

photos  ResNet-50 on the 500 ImageNet photos in ../shared/data: a fixed box, class maps, and a regressor
        that is trained on the first 400. Every constant was chosen on those 400.
scenes  A detector on LeNet-5's features, on scenes composed from Fashion-MNIST's items.
"""

import csv
import tempfile
from pathlib import Path

import click
import msgspec
import numpy as np
from PIL import Image

from cnnreg.cli.output import print_table, remark
from cnnreg.converters.boxes.run import BoxJob, train_boxes
from cnnreg.converters.export import export_network
from cnnreg.converters.training.plan import TrainingRequest
from cnnreg.converters.training.run import train
from cnnreg.datasets import Sample, open_dataset
from cnnreg.datasets.boxes import Example, open_boxes, survey
from cnnreg.registry import Registry, Version
from cnnreg.service.evaluation.statistics import p_value
from cnnreg.service.locating.evaluation import evaluate_boxes, try_on
from cnnreg.service.locating.locator import Locator
from cnnreg.service.locating.metrics import ImageBoxes, average_precisions
from tests.support import SHARED_DATA

FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
HEADER = ("file", "class", "x0", "y0", "x1", "y1")
SCENE_SIZES = ((96, 96), (128, 96), (96, 128))
ITEM_SIDES = (24, 40)
MOST_ITEMS = 6


@click.command(help=__doc__)
@click.argument("part", type=click.Choice(["photos", "scenes"]))
@click.option("--quick", is_flag=True, help="Only show that it runs.")
@click.option("--keep", type=click.Path(path_type=Path), help="Work in this folder, and reuse what it holds.")
def main(part: str, quick: bool, keep: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        (photos if part == "photos" else scenes)(Registry(folder / "registry"), folder, quick)


def photos(registry: Registry, folder: Path, quick: bool) -> None:
    backbone = export_network(registry, "resnet18" if quick else "resnet50")
    listed = open_boxes(SHARED_DATA / "imagenet/boxes.csv")[: 20 if quick else None]
    examples = survey(listed, backbone.manifest.labels, backbone.manifest.synsets, remark)
    cut = len(examples) * 4 // 5
    rows = [(s.image.source, label, *corners) for s in listed[:cut] for label, corners in s.objects]
    job = BoxJob(boxes=write_csv(folder / "photos.csv", rows), parent=backbone, epochs=2 if quick else None)
    regressor = train_boxes(registry, job, remark)

    mapped = run(registry, backbone, examples)
    # The fixed box has the same five classes, and the size that does best on the first four fifths.
    share = max(
        np.arange(0.5, 1, 0.05), key=lambda share: sum(hits(centred(mapped, examples, share)[:cut], 5))
    )
    fixed = centred(mapped, examples, share)
    print(f"The fixed box spans {share:.0%} of each side. All {len(examples)} photos:")
    compare({"fixed box": fixed, "class map": mapped})
    print(f"The last {len(examples) - cut}:")
    regressed = run(registry, regressor, examples[cut:])
    compare({"fixed box": fixed[cut:], "class map": mapped[cut:], "regressor": regressed})


def run(registry: Registry, version: Version, examples: list[Example]) -> list[ImageBoxes]:
    with Locator(version, registry=registry) as locator:
        return try_on(locator, examples, remark)


def centred(trials: list[ImageBoxes], examples: list[Example], share: float) -> list[ImageBoxes]:
    result = []
    for trial, example in zip(trials, examples, strict=True):
        corners = tuple((0.5 + share / 2 * np.array([-1, -1, 1, 1])) * (example.size * 2))
        result.append(
            trial._replace(boxes=[msgspec.structs.replace(box, box=corners) for box in trial.boxes])
        )
    return result


def hits(trials: list[ImageBoxes], guesses: int) -> np.ndarray:
    return np.array([trial.located(guesses) for trial in trials])


def compare(methods: dict[str, list[ImageBoxes]]) -> None:
    """Each method's figures, and its top-5 answers paired with those of the methods before it."""
    rows, before = [], {}
    for name, trials in methods.items():
        right = hits(trials, 5)
        changes = {
            other: (int((right & ~was).sum()), int((was & ~right).sum())) for other, was in before.items()
        }
        paired = "; ".join(f"{other}: +{a} -{b}, p={p_value(a, b):.2g}" for other, (a, b) in changes.items())
        mean_precision = np.mean(list(average_precisions(trials).values()))
        errors = (f"{1 - hits(trials, guesses).mean():.1%}" for guesses in (1, 5))
        rows.append((name, *errors, f"{mean_precision:.3f}", paired))
        before[name] = right
    print_table(("METHOD", "TOP-1 ERROR", "TOP-5 ERROR", "mAP", "AGAINST"), rows)


def scenes(registry: Registry, folder: Path, quick: bool) -> None:
    job = TrainingRequest(
        network="lenet5", data=FASHION, name="fashion", overrides={"epochs": 1 if quick else 3}
    )
    backbone = train(registry, job, remark)
    items = open_dataset(FASHION)
    training = compose(folder / "train", items.train, 50 if quick else 1500, seed=0)
    test = compose(folder / "test", items.test, 20 if quick else 500, seed=1)
    box_job = BoxJob(boxes=training, parent=backbone, detect=True, epochs=2 if quick else None)
    detector = train_boxes(registry, box_job, remark)
    result = evaluate_boxes(registry, detector, test, remark=remark)
    print(
        f"mAP {result.map:.3f} on {result.objects} test items in {result.images} scenes, at {result.scales}"
    )
    print("By class:", " ".join(f"{precision:.2f}" for precision in result.average_precisions.values()))
    empty = [scene.image.source for scene in open_boxes(test) if not scene.objects]
    with Locator(detector, registry=registry) as locator:
        silent = sum(not record.boxes for record in locator.locate(empty))
    print(f"Nothing found in {silent} of {len(empty)} empty scenes")


def compose(folder: Path, items: list[Sample], count: int, seed: int) -> Path:
    """Scenes of up to six items at random sizes and places, none overlapping, on dim blotches and grain."""
    folder.mkdir(exist_ok=True)
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        width, height = size = SCENE_SIZES[number % len(SCENE_SIZES)]
        blotches = Image.fromarray(random.integers(0, 50, (6, 6), np.uint8)).resize(
            size, Image.Resampling.BICUBIC
        )
        scene = np.asarray(blotches) + random.integers(0, 20, (height, width), np.uint8)
        free, name, first_row = np.ones(scene.shape, bool), f"{number:04}.png", len(rows)
        for _ in range(random.integers(MOST_ITEMS + 1)):
            item, side = items[random.integers(len(items))], int(random.integers(*ITEM_SIDES, endpoint=True))
            picture = Image.fromarray(item.pixels).resize((side, side), Image.Resampling.BILINEAR)
            pixels = np.asarray(picture.crop(picture.point(lambda level: level > 20).getbbox()))
            for y, x in random.integers(0, np.subtract(scene.shape, pixels.shape), (20, 2), endpoint=True):
                place = np.s_[y : y + len(pixels), x : x + pixels.shape[1]]
                if free[place].all():
                    scene[place], free[place] = np.maximum(scene[place], pixels), False
                    rows.append((name, item.label, x, y, place[1].stop, place[0].stop))
                    break
        if len(rows) == first_row:
            rows.append((name,))
        Image.fromarray(scene).save(folder / name)
    return write_csv(folder / "boxes.csv", rows)


def write_csv(path: Path, rows: list[tuple]) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([HEADER, *rows])
    return path


if __name__ == "__main__":
    main()
