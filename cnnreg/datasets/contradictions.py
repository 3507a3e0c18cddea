"""Identical images under different classes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import cache

from cnnreg.datasets.classes import class_key
from cnnreg.datasets.samples import Remark, Sample
from cnnreg.errors import InputError
from cnnreg.images import probe

# Real data sets have a few. More than this share, and more than this many, is a fault of the layout.
MANY_SHARE, MANY_AT_LEAST = 0.05, 10
_MOST_LISTED = 20
_SAMPLED_BYTES = 256


def without_contradictions(samples: Sequence[Sample], remark: Remark) -> list[Sample]:
    """Leave out and list the images that have several classes. Raises InputError if there are many."""
    groups = _contradictions(samples)
    doubtful = {at for group in groups for at in group}
    if not doubtful:
        return list(samples)
    lines = [_describe([samples[at] for at in group]) for group in groups[:_MOST_LISTED]]
    many = len(doubtful) > min(max(MANY_SHARE * len(samples), MANY_AT_LEAST), len(samples) / 2)
    if many:
        listed_twice = samples[groups[0][0]].source == samples[groups[0][-1]].source
        cause = (
            "images have several classes each, where a classifier needs one"
            if listed_twice
            else "images are identical copies under different classes"
        )
        count = len(groups) if listed_twice else len(doubtful)
        raise InputError(f"{count:,} {cause}: {lines[0]}. `cnnreg audit` lists them all")
    for line in lines:
        remark(f"Leaving out an image that has several classes: {line}")
    if len(groups) > len(lines):
        remark(f"Leaving out {len(groups) - len(lines):,} more such images; `cnnreg audit` lists them all")
    return [sample for at, sample in enumerate(samples) if at not in doubtful]


def _contradictions(samples: Sequence[Sample]) -> list[list[int]]:
    """Groups of positions. Cheap tests come first, so that few files are read whole."""
    key_of = cache(class_key)

    def refine(groups: Iterable[Iterable[int]], test: Callable[[Sample], Hashable]) -> list[list[int]]:
        alike = defaultdict(list)
        for number, group in enumerate(groups):
            for at in group:
                with suppress(InputError, OSError):  # whoever reads the image reports it
                    alike[number, test(samples[at])].append(at)
        return [each for each in alike.values() if len({key_of(samples[at].label) for at in each}) > 1]

    return sorted(refine(refine(refine([range(len(samples))], _size), _middle), _digest))


def _digest(sample: Sample) -> int:
    """Raises InputError for what is no image, such as the error page that many downloads left."""
    return sample.digest(probe(sample.read()).data if sample.pixels is None else None)


def _size(sample: Sample) -> int:
    return sample.span().size if sample.pixels is None else sample.pixels.size


def _middle(sample: Sample) -> int:
    if sample.pixels is not None:
        return hash(sample.pixels[len(sample.pixels) // 2].tobytes())
    span = sample.span()
    return hash(span.read(span.size // 2, _SAMPLED_BYTES))


def _describe(copies: Sequence[Sample]) -> str:
    first = copies[0]
    other = next(each for each in copies if class_key(each.label) != class_key(first.label))
    if first.source == other.source:
        return f"{first.source} is both {first.label!r} and {other.label!r}"
    return f"{first.source} is {first.label!r}, but the identical {other.source} is {other.label!r}"
