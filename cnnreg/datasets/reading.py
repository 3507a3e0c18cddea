"""From the DATA argument to samples."""

import re
from collections.abc import Sequence
from pathlib import Path

from cnnreg.datasets.contradictions import without_contradictions
from cnnreg.datasets.layouts import LayoutReader
from cnnreg.datasets.names import SPLITS
from cnnreg.datasets.samples import NO_CLASS, Dataset, Remark, Sample, as_text
from cnnreg.datasets.webdataset import expand_braces
from cnnreg.errors import InputError, NotFoundError

_LAYOUTS = "give a folder of class folders, a CSV of file and class, or another layout in docs/data.md"
_BETWEEN_TAGS = re.compile(r"\s*[ ,;|]\s*")


def _ignore(_: str) -> None:
    pass


def open_dataset(path: Path, remark: Remark = _ignore, *, for_evaluation: bool = False) -> Dataset:
    """List labelled images, in a fixed order, without those that the data gives several classes.

    With `for_evaluation`, the data set holds only the split to measure on, and no other is opened.
    """
    samples = labelled_samples(path, remark)
    splits = {sample.split or "train" for sample in samples if sample.label != NO_CLASS}
    if for_evaluation and len(splits) > 1:
        best = "test" if "test" in splits else "val"
        remark(f"Using the {best} split of {path}")
        samples = [sample for sample in samples if sample.split == best or sample.label == NO_CLASS]
    dataset = Dataset([])
    for sample in _keep_held_out(without_contradictions(samples, remark), remark):
        getattr(dataset, "no_class" if sample.label == NO_CLASS else sample.split or "train").append(sample)
    if not dataset.for_evaluation:
        raise InputError(f"{path} holds only images of the class {NO_CLASS}")
    return dataset


def labelled_samples(path: Path, remark: Remark = _ignore) -> list[Sample]:
    """Every image that has a class, in all splits, whatever contradicts it."""
    reader = LayoutReader(remark)
    samples = reader.read(_paths(path))
    labelled = [sample for sample in samples if sample.label]
    if reader.faults and not labelled:
        raise reader.faults[0]
    if not labelled:
        found = f", though it has {len(samples):,} without a class" * bool(samples)
        raise InputError(f"{path} holds no labelled images{found}; {_LAYOUTS}")
    if len(labelled) < len(samples):
        first = next(sample.source for sample in samples if not sample.label)
        remark(f"Leaving out {len(samples) - len(labelled):,} images without a class, such as {first}")
    _remark_on_tags(labelled, remark)
    return labelled


def open_images(path: Path, remark: Remark = _ignore) -> list[Sample]:
    """For work that needs no classes: a data set's training images, or else all its images."""
    # It has an image once for each of its classes.
    listed = LayoutReader(remark, name_classes=False).read(_paths(path))
    samples = list({(each.source, id(each.member)): each for each in listed}.values())
    if not samples:
        raise InputError(f"{path} holds no images")
    return [sample for sample in samples if sample.split in ("", "train")] or samples


def data_name(path: Path) -> str:
    """What to call the data in a record that others will see: "birds" or "birds/test", not its whole path."""
    path = path.resolve()
    vague = path.stem.lower() in (*SPLITS, "labels")
    return as_text(f"{path.parent.name}/{path.name}" if vague else path.name)


def _paths(path: Path) -> list[Path]:
    ranged = "{" in str(path) and not path.exists()
    paths = list(map(Path, expand_braces(str(path)))) if ranged else [path]
    if missing := next((each for each in paths if not each.exists()), None):
        raise NotFoundError(
            f"{missing} does not exist; {'shorten the range' if len(paths) > 1 else _LAYOUTS}"
        )
    return paths


def _keep_held_out(samples: list[Sample], remark: Remark) -> list[Sample]:
    """A file that is listed both for training and as held out, as in `trainval.txt`, is only held out."""
    held_out = {each.source for each in samples if each.split in ("val", "test") and not each.member}
    twice = {each.source for each in samples if each.split in ("", "train") and each.source in held_out}
    kept = [each for each in samples if each.split in ("val", "test") or each.source not in twice]
    if not twice or all(each.split in ("val", "test") for each in kept):
        return samples
    remark(f"Not training on {len(twice):,} images that are also listed as held out, such as {min(twice)}")
    return kept


def _remark_on_tags(samples: Sequence[Sample], remark: Remark) -> None:
    """A label such as "rust scab", beside "rust" and "scab", may be two classes in one cell."""
    labels = {sample.label for sample in samples}
    for label in sorted(labels):
        if len(tags := _BETWEEN_TAGS.split(label)) > 1 and labels.issuperset(tags):
            remark(
                f"Taking {label!r} for a class of its own, though it may mean several: an image has one class"
            )
            return
