"""Academic data sets whose layouts follow no general rule. Each is known by the files that it ships."""

import csv
from collections.abc import Callable, Iterator
from pathlib import Path

from cnnreg.datasets.arrays import load_matlab
from cnnreg.datasets.folders import files_below, read_class_folder, subfolders
from cnnreg.datasets.labels import read_class_names
from cnnreg.datasets.samples import Sample
from cnnreg.errors import InputError, first_line


def read_published(folder: Path) -> list[Sample]:
    """Empty unless the folder has one of these layouts."""
    for name, (read, *files) in _LAYOUTS.items():
        if all((folder / file).exists() for file in files):
            try:
                return list(read(folder))
            except (LookupError, ValueError, TypeError) as error:
                raise InputError(
                    f"{folder} has the files of {name}, but they differ from the published ones "
                    f"({type(error).__name__}: {first_line(error)}); list its images in a CSV"
                ) from None
    return []


def _pairs(path: Path) -> dict[str, str]:
    """Each line's first word, with the rest of the line."""
    lines = filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines()))
    return {line.split()[0]: line.split(None, 1)[1] for line in lines if not line.startswith("#")}


def _birds(folder: Path) -> Iterator[Sample]:
    names = read_class_names(folder / "classes.txt").by_number
    classes, trains = _pairs(folder / "image_class_labels.txt"), _pairs(folder / "train_test_split.txt")
    for key, file in _pairs(folder / "images.txt").items():
        number, split = int(classes[key]), "train" if trains[key] == "1" else "test"
        yield Sample(f"{folder}/images/{file}", names[number], number=number, split=split)


def _pets(folder: Path) -> Iterator[Sample]:
    for split, file in (("train", "trainval.txt"), ("test", "test.txt")):
        for name, numbers in _pairs(folder / "annotations" / file).items():
            breed, number = name.rpartition("_")[0], int(numbers.split()[0])
            yield Sample(f"{folder}/images/{name}.jpg", breed, number=number, split=split)


def _aircraft(folder: Path) -> Iterator[Sample]:
    for split in ("train", "val", "test"):
        for name, variant in _pairs(folder / f"images_variant_{split}.txt").items():
            yield Sample(f"{folder}/images/{name}.jpg", variant, split=split)


def _flowers(folder: Path) -> Iterator[Sample]:
    classes, splits = load_matlab(folder / "imagelabels.mat")["labels"], load_matlab(folder / "setid.mat")
    for split, key in (("train", "trnid"), ("val", "valid"), ("test", "tstid")):
        for image in splits[key].tolist():
            yield Sample(f"{folder}/jpg/image_{image:05}.jpg", str(classes[image - 1]), split=split)


def _dogs(folder: Path) -> Iterator[Sample]:
    for split in ("train", "test"):
        for file in load_matlab(folder / f"{split}_list.mat")["file_list"].tolist():
            yield Sample(f"{folder}/Images/{file}", file.partition("/")[0], split=split)


def _cars(folder: Path) -> Iterator[Sample]:
    names = load_matlab(folder / "devkit/cars_meta.mat")["class_names"].tolist()
    # The classes of the test images were published later, in a file of their own.
    tests = sorted(folder.glob("**/cars_test_annos_withlabels.mat"))[:1]
    for split, file in zip(("train", "test"), [folder / "devkit/cars_train_annos.mat", *tests], strict=False):
        for row in load_matlab(file)["annotations"]:
            source, number = f"{folder}/cars_{split}/{row['fname']}", int(row["class"])
            yield Sample(source, names[number - 1], number=number, split=split)
    if not tests and (folder / "cars_test").is_dir():
        yield from (Sample(file, "", split="test") for file in files_below(folder / "cars_test"))


def _imagenet(folder: Path) -> Iterator[Sample]:
    images = folder / "ILSVRC/Data/CLS-LOC"
    for synset in subfolders(images / "train") if (images / "train").is_dir() else ():
        yield from read_class_folder(synset)
    with (folder / "LOC_val_solution.csv").open(encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            synset_id = row["PredictionString"].split()[
                0
            ]  # then its box, and any further objects of the class
            yield Sample(f"{images}/val/{row['ImageId']}.JPEG", synset_id, split="val")


_LAYOUTS: dict[str, tuple[Callable[[Path], Iterator[Sample]], *tuple[str, ...]]] = {
    "CUB-200": (_birds, "images.txt", "image_class_labels.txt", "train_test_split.txt", "classes.txt"),
    "Oxford-IIIT Pet": (_pets, "images", "annotations/trainval.txt", "annotations/test.txt"),
    "FGVC-Aircraft": (_aircraft, "images", "images_variant_train.txt"),
    "Oxford 102 Flowers": (_flowers, "jpg", "imagelabels.mat", "setid.mat"),
    "Stanford Dogs": (_dogs, "Images", "train_list.mat", "test_list.mat"),
    "Stanford Cars": (_cars, "cars_train", "devkit/cars_meta.mat", "devkit/cars_train_annos.mat"),
    "Kaggle's ImageNet": (_imagenet, "ILSVRC/Data/CLS-LOC", "LOC_val_solution.csv"),
}
