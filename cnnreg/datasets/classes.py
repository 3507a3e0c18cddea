"""From the classes that data names to a model's outputs. The order of folders never matters."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from cnnreg.datasets.samples import Sample
from cnnreg.errors import InputError, listing

_WHOLE_NUMBER = re.compile(r"0*([0-9]{1,9})(?:[.,]0{1,2})?")
_SCIENTIFIC = re.compile(r"[0-9](\.[0-9]+)?[eE]\+0[0-8]")
# WordNet's names that would otherwise lead to a namesake among ImageNet's classes, or to none.
_NAMESAKES = {
    "Cardigan": ("n02113186", "n02963159"),
    "Cardigan, Cardigan Welsh corgi": ("n02113186",),
    "crane": ("n02012849", "n03126707"),
    "maillot, tank suit": ("n03710721",),
}


def class_names(samples: Iterable[Sample]) -> tuple[str, ...]:
    """Labels for a new model: in the order of the data's own numbers for them, or else sorted.

    "Cat" and "cat" are one class, under its commoner spelling.
    """
    samples, names = list(samples), dict[str, str]()
    for label, _ in Counter(sample.label for sample in samples).most_common():
        first = names.setdefault(class_key(label), label)
        if len(label) == 1 and first == label.swapcase() != label:  # in an alphabet, case may be the class
            raise InputError(
                f"{first!r} and {label!r} would be one class, as letter case doesn't count; "
                "spell them alike, or name them apart, as upper-a and lower-a"
            )
    order = sorted(names, key=lambda key: (0, int(key), "") if _is_number(key) else (1, 0, key))
    numbers = {class_key(label): number for label, number in _stated_numbers(samples).items()}
    if len(numbers) == len(names):
        order.sort(key=numbers.__getitem__)
    return tuple(names[key] for key in order)


def match_classes(samples: Sequence[Sample], labels: Sequence[str], synsets: Sequence[str] = ()) -> list[int]:
    """Each sample's index in `labels`: by name, by synset id, or by the index that it states."""
    matcher = _Matcher(labels, synsets)
    found = {label: matcher.candidates(label) for label in dict.fromkeys(sample.label for sample in samples)}
    stated = _stated_numbers(samples)
    # A class's number settles a doubtful name only where the other names bear the numbering out.
    numbering_holds = 2 * sum(found[label] == [number] for label, number in stated.items()) > len(stated)
    for label, number in stated.items():
        if len(found[label]) != 1:
            by_index = [number] if numbering_holds and number < len(labels) else []
            found[label] = matcher.placeholders(number) or by_index or found[label]
    if unknown := [label for label, indices in found.items() if not indices]:
        raise InputError(
            f"the data has classes that the model lacks: {listing(map(repr, unknown), 5)}. "
            f"Name each by one of its labels ({listing(map(repr, labels), 10)}), a synset id or an index"
        )
    for label, indices in found.items():
        if len(indices) > 1:
            raise InputError(
                f"{label!r} could be class {' or '.join(map(str, indices))}; give its index instead"
            )
    return [found[sample.label][0] for sample in samples]


def _stated_numbers(samples: Iterable[Sample]) -> dict[str, int]:
    return {sample.label: sample.number for sample in samples if sample.number is not None}


class _Matcher:
    def __init__(self, labels: Sequence[str], synsets: Sequence[str]) -> None:
        self._exact = _indices((label, index) for index, label in enumerate(labels))
        self._names = _indices((class_key(label), index) for index, label in enumerate(labels))
        self._synsets = _indices((synset, index) for index, synset in enumerate(synsets))
        # ImageNet's names come short ("tench") or with their synonyms ("tench, Tinca tinca").
        self._short_names = _indices(
            (class_key(label.partition(",")[0]), index) for index, label in enumerate(labels) if synsets
        )
        # Where labels are themselves numbers, a number is a name: taking it for an index would shift classes.
        self._index_limit = 0 if any(map(_is_number, self._names)) else len(labels)

    def placeholders(self, number: int) -> list[int]:
        """The class whose label is only this number: "3", or Transformers' "LABEL_3"."""
        return self._names.get(str(number)) or self._names.get(f"label {number}") or []

    def candidates(self, label: str) -> list[int]:
        key = class_key(label)
        return (
            self._exact.get(label)
            or [at for synset in _NAMESAKES.get(_spaced(label), ()) for at in self._synsets.get(synset, ())]
            or self._names.get(key)
            or self._synsets.get(key[:9])
            or self._short_names.get(key.partition(",")[0])
            or ([int(key)] if _is_number(key) and int(key) < self._index_limit else [])
        )


def _indices(pairs: Iterable[tuple[str, int]]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for name, index in pairs:
        indices[name].append(index)
    return indices


def class_key(label: str) -> str:
    """Ignore what file systems and spreadsheets change: case, accents' encoding, underscores, "07", "7.0"."""
    key = _spaced(unicodedata.normalize("NFKC", label).casefold()).rstrip(".")
    return key if (number := whole_number(key)) is None else str(number)


def whole_number(text: str) -> int | None:
    """Of "7", "007", "7.0" or, as NumPy saves it, "7.000e+00"."""
    if _SCIENTIFIC.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    return int(number[1]) if (number := _WHOLE_NUMBER.fullmatch(text)) else None


def _spaced(label: str) -> str:
    return " ".join(label.replace("_", " ").split())


def _is_number(key: str) -> bool:
    return bool(_WHOLE_NUMBER.fullmatch(key))
