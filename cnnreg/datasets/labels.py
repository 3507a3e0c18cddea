"""Files that name classes: a name a line, numbered lines, a table, JSON or YAML."""

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from cnnreg.errors import InputError
from cnnreg.tables import SEPARATORS, find_column

# Where Transformers, timm, torchvision, Ultralytics and others keep them, best first.
_KEYS = (
    *("id2label", "label2id", "label_names", "class_names", "classnames", "class_to_idx", "idx_to_class"),
    *("class_indices", "names", "classes", "labels", "categories"),
)
_NUMBER_COLUMNS = (
    *("index", "idx", "id", "classindex", "classidx", "classid", "labelid", "labelindex", "categoryid"),
    *("number", "no", "nr", "label", "class"),
)
_NAME_COLUMNS = (
    *("name", "classname", "labelname", "categoryname", "displayname", "signname", "names"),
    *("label", "class", "category", "labels", "classes", "species", "description"),
)
_NUMBER = r"""["']?(?P<number>[0-9](?:\.[0-9]+)?[eE]\+0[0-6]|[0-9]{1,7}(?:\.0+)?)["']?"""
_MARK = r"(?P<mark>\s*[,;:|=\t]\s*|[.)]\s+|\s+-\s+)"
_NUMBERED_LINES = (
    re.compile(rf"\{{?\s*{_NUMBER}(?:{_MARK}|\s+|(?<=[0-9]{{3}})\.)(?P<name>\S.*?)[,}}]?"),
    re.compile(rf"\{{?\s*(?P<name>\S.*?)(?:{_MARK}|\s+){_NUMBER}[,;|}}]?"),
)
_NUMBER_BEFORE_NAME = re.compile(r"0*([0-9]+)\.(?=\D)")  # CUB-200's "7 007.Parakeet_Auklet"
_LARGEST_FILE = 64 * 2**20  # bytes


class ClassNames(NamedTuple):
    by_number: dict[int, str]  # in order. A name that occurs twice carries its number: "crane (134)"
    numbered: bool  # whether the file states the numbers, or they are the names' places, from 0


def read_class_names(path: Path) -> ClassNames:
    if path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{path} is over {_LARGEST_FILE >> 20} MiB, too large for a list of classes")
    try:
        text = path.read_text("utf-8-sig").strip()
        if "\0" in text:
            raise UnicodeError
        match path.suffix.lower():
            case ".json":
                found = _from_document(json.loads(text), path)
            case ".yaml" | ".yml":  # with every value as text, or a class called "no" would become False
                found = _from_document(yaml.load(text, yaml.BaseLoader), path)
            case _:
                found = _from_lines(text.split("\n"), path)
    except UnicodeError:
        raise InputError(f"{path} can't be read: save it as UTF-8") from None
    except (ValueError, yaml.YAMLError, csv.Error, RecursionError) as error:
        raise InputError(f"{path} can't be read: {' '.join(str(error).split())}") from None
    names = {at: unicodedata.normalize("NFC", " ".join(name.split())) for at, name in found.by_number.items()}
    return ClassNames(told_apart(names), found.numbered)


def told_apart(names: Mapping[int, str]) -> dict[int, str]:
    """Add its number to each name that two classes share, as ImageNet's cranes and maillots do."""
    counts = Counter(names.values())
    return {number: f"{name} ({number})" if counts[name] > 1 else name for number, name in names.items()}


def _numbered(pairs: Iterable[tuple[int, str]], path: Path) -> ClassNames:
    names: dict[int, str] = {}
    for number, name in pairs:
        if not name.strip():
            raise InputError(f"{path} has no name for class {number}")
        if names.setdefault(number, name.strip()) != name.strip():
            raise InputError(f"{path} gives the number {number} to both {names[number]!r} and {name!r}")
    return ClassNames(dict(sorted(names.items())), numbered=True)


def _in_order(names: Iterable[str]) -> ClassNames:
    return ClassNames(dict(enumerate(filter(None, map(str.strip, names)))), numbered=False)


def _from_document(document: Any, path: Path) -> ClassNames:
    if isinstance(document, dict):
        if holders := [key for key in _KEYS if isinstance(document.get(key), dict | list) and document[key]]:
            return _from_document(document[holders[0]], path)
        if isinstance(document.get("pretrained_cfg"), dict):
            return _from_document(document["pretrained_cfg"], path)
        if all(map(_is_number, document)):
            return _numbered(((_number(number), _text(name)) for number, name in document.items()), path)
        if all(map(_is_number, document.values())):
            return _numbered(((_number(number), str(name)) for name, number in document.items()), path)
        raise InputError(
            f"{path} names no classes: it needs a list of names, or a numbering such as id2label"
        )
    if isinstance(document, list) and document and all(isinstance(each, dict) for each in document):
        header = list(map(str, document[0]))
        if found := _from_table(
            header, [[str(each.get(key, "")) for key in header] for each in document], path
        ):
            return found
    if not isinstance(document, list) or not all(isinstance(name, str | int) for name in document):
        raise InputError(f"{path} must be a list of class names, in the order of the outputs")
    return _in_order(map(str, document))


def _text(name: object) -> str:
    """Keras gives a list of the synset id and the name."""
    return " ".join(map(str, name)) if isinstance(name, list) else "" if name is None else str(name)


def _from_lines(lines: Sequence[str], path: Path) -> ClassNames:
    lines = [line for line in map(str.strip, lines) if line.strip(SEPARATORS + "{} ")]
    lines = [line for line in lines if not line.startswith(("# ", "sep="))]
    for at, line in enumerate(lines[:10]):  # titles may stand above a header
        separator = max(SEPARATORS, key=line.count)
        if separator in line or (not at and path.suffix.lower() in (".csv", ".tsv")):
            header, *rows = csv.reader(lines[at:], delimiter=separator, skipinitialspace=True)
            if found := _from_table(header, [row for row in rows if row != header], path):
                return found
    for pattern in _NUMBERED_LINES:
        if found := _from_numbered_lines([pattern.fullmatch(line) for line in lines], lines, path):
            return found
    return _in_order(map(_unquoted, lines))


def _from_table(header: list[str], rows: list[list[str]], path: Path) -> ClassNames | None:
    """The names under a header that says which column is which."""
    columns = [[row[at].strip() if at < len(row) else "" for row in rows] for at in range(len(header))]
    numeric = [bool(column) and all(map(_is_number, column)) for column in columns]
    names = find_column(["" if numeric[at] else cell for at, cell in enumerate(header)], _NAME_COLUMNS)
    # pandas leaves its index without a heading.
    numbers = find_column(
        [cell.strip() or "no" if numeric[at] else "" for at, cell in enumerate(header)], _NUMBER_COLUMNS
    )
    if names is None or any(map(_is_number, header)):
        return None
    if numbers is not None:
        return _numbered(zip((_number(cell) for cell in columns[numbers]), columns[names], strict=True), path)
    if find_column(header, _NUMBER_COLUMNS) not in (None, names) and any(map(_is_number, columns[0])):
        raise InputError(f"{path} numbers only some of its classes; number all of them, or none")
    return _in_order(columns[names])


def _from_numbered_lines(
    matches: Sequence[re.Match[str] | None], lines: Sequence[str], path: Path
) -> ClassNames | None:
    """None where the numbers are part of the names, as in "10 cents" or "Type 1"."""
    found = [match for match in matches if match]
    numbers, names = (
        [_number(match["number"]) for match in found],
        [_unquoted(match["name"]) for match in found],
    )
    if len(found) < max(2, len(lines) / 2) or len(set(names)) < 0.9 * len(names):
        return None
    counts_up = min(numbers) <= 1 and max(numbers) <= 1.1 * len(numbers) + 1
    if not (counts_up or all(match["mark"] for match in found)):
        return None
    # A title or a header may stand above class 0. Above class 1, a single word might be class 0 itself.
    first = matches.index(found[0])
    titles = first if min(numbers) == 0 or all(re.search(r"[\s,;|:]", line) for line in lines[:first]) else 0
    for line, match in zip(lines[titles:], matches[titles:], strict=True):
        if not match:
            raise InputError(f"{path} numbers its classes, but not {line!r}; number all of them, or none")
    return _numbered(((n, _without_number(name, n)) for n, name in zip(numbers, names, strict=True)), path)


def _without_number(name: str, number: int) -> str:
    repeated = _NUMBER_BEFORE_NAME.match(name)
    return name[repeated.end() :] if repeated and int(repeated[1]) == number else name


def _unquoted(name: str) -> str:
    name = name.strip().rstrip(SEPARATORS).strip()
    quoted = len(name) > 1 and name[0] == name[-1] and name[0] in "'\""
    return name[1:-1].replace('""', '"') if quoted else name


def _is_number(value: object) -> bool:
    return bool(re.fullmatch(_NUMBER, str(value).strip()))


def _number(value: object) -> int:
    return int(float(str(value)))
