"""Which columns of a table give each row's class and split."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from cnnreg.datasets.classes import whole_number
from cnnreg.datasets.names import SPLITS, class_of, is_container, split_in
from cnnreg.datasets.samples import Remark
from cnnreg.errors import InputError, listing
from cnnreg.tables import find_column, heading

CLASS_COLUMNS = (
    *("class", "label", "classname", "labelname", "category"),
    *("synset", "wnid", "classid", "classindex", "labelid", "target"),
    *("labels", "classes", "cls", "classidx", "categoryname", "categoryid", "finelabel", "groundtruth"),
    *("breed", "species", "diagnosis", "dx", "emotion", "tags", "noisylabels"),
)
_NAME_COLUMNS = ("class", "label", "classname", "labelname", "category", "categoryname", "labels")
_NUMBER_COLUMNS = ("classid", "classindex", "classidx", "labelid", "categoryid", "label", "class", "target")
_NOT_CLASSES = frozenset({"unnamed", "index", "text", "caption", "description", "prompt"})
# A true cell under one of these headings puts the row in the first split, and a false one in the second.
_FLAGS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation", "valid", "val", "validation"), ("val", "train")),
    **dict.fromkeys(("istest", "test", "isholdout", "holdout"), ("test", "train")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage", "train"), ("train", "test")),
}
_HINTS_OF_SPLITS = frozenset({"fold", "kfold", "cvfold", "partition", "subset", "set", "splitid"})
_SPLIT_ORDER = ("train", "val", "test")
_MOST_SPLIT_NAMES = 10  # different cells in a column of splits
_TRUTH = {"true": True, "yes": True, "false": False, "no": False, "": False}
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]")
_MISSING_NUMBER = re.compile(r"nan|n/?a|null|none|-?inf|[-?]", re.IGNORECASE)
_QUOTED_OR_BARE = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,'"]+)""")
_BOX_EDGES = 4
_STRAY_SHARE = 0.1  # of the cells; with more that are neither 1 nor 0, the columns are something else


class Classes(NamedTuple):
    labels: list[list[str]]  # for each row: one, none, or several that contradict each other
    numbers: dict[str, int]  # by label, where another column states them
    blanks: Sequence[int] = ()  # rows whose cell is empty, unlike a row of zeros or an empty list
    guess: str = ""  # the column's heading, if it was taken only as there is no other


class UnclearClassError(InputError):
    """Several columns could hold the class."""


class Columns:
    """A table's cells, by column, without the one that names the images. `where` names a row in messages."""

    def __init__(
        self, name: str, header: Sequence[str], cells: Sequence[Sequence[str]], where: Callable[[int], str]
    ) -> None:
        self._name, self._where, self._headed = name, where, any(header)
        self._header, self._cells = list(header), list(cells)

    def take_splits(self, remark: Remark) -> list[str] | None:
        """Each row's split, if columns state it. They are then no candidates for the class."""
        class_column = find_column(self._header, CLASS_COLUMNS)
        titles = {at: heading(title) for at, title in enumerate(self._header) if at != class_column}
        # Without "is", a column "train" of ones and zeros may be a class beside "bus" and "car".
        flags = {
            at: _FLAGS[title]
            for at, title in titles.items()
            if title in _FLAGS and (class_column is not None or title.startswith("is")) and self._is_flags(at)
        }
        named = {
            at: splits
            for at, title in titles.items()
            if (splits := self._as_splits(at, title, class_column is not None))
        }
        if named:
            best = max(named, key=lambda at: (titles[at] == "split", len(set(named[at]))))
            splits, used = named[best], {best}
        else:
            splits, used = self._from_split_flags(flags), set(flags)
        unused = {
            at
            for at, title in titles.items()
            if at not in used and len(self._header) > 1
            if at in flags or (not splits and title in _HINTS_OF_SPLITS) or self._looks_divided(at)
        }
        advice = "; to hold rows out, add a column 'split' of train, val and test" * (not splits)
        for at in sorted(used | unused, reverse=True):
            if at in unused:
                remark(f"Not using the column {self._header[at]!r} of {self._name}{advice}")
            del self._header[at], self._cells[at]
        return splits or None

    def _as_splits(self, at: int, title: str, has_class_column: bool) -> list[str] | None:
        """From a column of the splits' names."""
        cells = self._cells[at]
        values = set(cells)
        if title != "split" and len(values) > _MOST_SPLIT_NAMES:
            return None
        splits = {value: split_in(value) for value in values}
        # The same cell in every row, such as "rapid test", may mention a split by chance.
        plain = has_class_column and all(map(is_container, values))
        if all(splits.values()) and (len(set(splits.values())) > 1 or plain or title == "split"):
            return [splits[cell] for cell in cells]
        if title == "split":
            row = next(row for row, cell in enumerate(cells) if not splits[cell])
            raise InputError(f"{self._where(row)} has the split {cells[row]!r}; use train, val or test")
        return None

    def _from_split_flags(self, flags: Mapping[int, tuple[str, str]]) -> list[str]:
        """A row is in the split of its true flag. Where flags disagree, it is held out."""
        splits = []
        for cells in zip(*(self._cells[at] for at in flags), strict=True):
            stated = [split for (split, _), cell in zip(flags.values(), cells, strict=True) if _truth(cell)]
            splits.append(max(stated or [split for _, split in flags.values()], key=_SPLIT_ORDER.index))
        return splits

    def _looks_divided(self, at: int) -> bool:
        """Whether a column names two splits or more, among few other values."""
        values = set(self._cells[at])
        splits = {SPLITS[name] for name in map(str.lower, values) if name in SPLITS}
        return len(values) <= _MOST_SPLIT_NAMES and len(splits) > 1

    def classes(self) -> Classes | None:
        """None if no column holds classes."""
        flags = [at for at, title in enumerate(self._header) if title and self._is_flags(at)]
        # A heading such as "label" or "target" may itself be a class among the flags.
        named = find_column(self._header, CLASS_COLUMNS)
        if named in (None, *flags) and 2 * len(flags) > len(self._header) and self._is_one_hot(flags):
            return self._from_flags(flags)
        if named is not None:
            return self._from_column(named)
        candidates = [at for at in range(len(self._cells)) if self._may_be_class(at)]
        if len(candidates) > 1 and self._headed and self._are_mostly_flags(candidates):
            return self._from_flags(candidates)
        candidates = [at for at in candidates if any(self._cells[at])]
        if not self._headed and len(candidates) == 1 + _BOX_EDGES:  # Tiny ImageNet's class, then a box
            candidates = [at for at in candidates if whole_number(self._cells[at][0]) is None] or candidates
        if len(candidates) > 1:
            row = next(row for row, cell in enumerate(self._cells[candidates[1]]) if cell)
            raise UnclearClassError(
                f"{self._where(row)}: which of {listing(repr(self._cells[at][row]) for at in candidates)} is "
                "the class? Save a CSV with columns headed 'file' and 'class'"
            )
        if not candidates:
            return None
        return self._from_column(candidates[0])._replace(guess=self._header[candidates[0]])

    def _is_flags(self, at: int) -> bool:
        return all(_truth(value) is not None for value in set(self._cells[at]))

    def _is_one_hot(self, flags: Sequence[int]) -> bool:
        rows = zip(*(self._cells[at] for at in flags), strict=True)
        return len(flags) > 1 and all(sum(bool(_truth(cell)) for cell in row) == 1 for row in rows)

    def _are_mostly_flags(self, columns: Sequence[int]) -> bool:
        """Raises InputError for a stray cell among them."""
        strays = [
            (row, at) for at in columns for row, cell in enumerate(self._cells[at]) if _truth(cell) is None
        ]
        if 0 < len(strays) <= _STRAY_SHARE * len(columns) * len(self._cells[0]):
            row, at = min(strays)
            raise UnclearClassError(
                f"{self._where(row)} has {self._cells[at][row]!r} under {self._header[at]!r}; "
                "a column for each class holds only 1 and 0"
            )
        return not strays

    def _may_be_class(self, at: int) -> bool:
        title, cells = self._header[at], self._cells[at]
        if not self._headed:
            return any(cells)
        if heading(title) == "id":  # of an individual, such as a whale, if it repeats
            return len(self._cells) == 1 and len(set(cells)) < len(cells)
        return bool(title) and heading(title) not in _NOT_CLASSES

    def _from_flags(self, columns: Sequence[int]) -> Classes:
        names = [class_of(self._header[at]) for at in columns]
        rows = zip(*(self._cells[at] for at in columns), strict=True)
        labels = [
            [name for name, cell in zip(names, row, strict=True) if name and _truth(cell)] for row in rows
        ]
        return Classes(labels, {})

    def _from_column(self, at: int) -> Classes:
        cells, numbers = self._cells[at], {}
        name_column, number_column = (
            self._first_of(_NAME_COLUMNS, False),
            self._first_of(_NUMBER_COLUMNS, True),
        )
        if name_column is not None and number_column is not None and at in (name_column, number_column):
            pairs = set(zip(self._cells[name_column], self._cells[number_column], strict=True))
            if len(pairs) == len(dict(pairs)) == len({number for _, number in pairs}):
                cells = self._cells[name_column]
                numbers = {name: whole_number(number) or 0 for name, number in pairs}
        tags = heading(self._header[at]) == "tags"
        values = set(cells)
        missing = {value for value in values if not value or _SPREADSHEET_ERROR.fullmatch(value)}
        if _are_numbers(
            rest := [value for value in values - missing if not _MISSING_NUMBER.fullmatch(value)]
        ):
            missing = values - set(rest)
        labels = {cell: [] if cell in missing else labels_in(cell, tags) for cell in values}
        blanks = [row for row, cell in enumerate(cells) if cell in missing]
        return Classes([labels[cell] for cell in cells], numbers, blanks)

    def _first_of(self, titles: Sequence[str], numeric: bool) -> int | None:
        header = [
            title if heading(title) in titles and _are_numbers(cells) == numeric else ""
            for title, cells in zip(self._header, self._cells, strict=True)
        ]
        return find_column(header, titles)


@lru_cache(64)
def _truth(cell: str) -> bool | None:
    """None for a cell that is neither true nor false, 1 nor 0."""
    number = whole_number(cell)
    return bool(number) if number in (0, 1) else _TRUTH.get(cell.lower())


def _are_numbers(cells: Sequence[str]) -> bool:
    return all(whole_number(value) is not None for value in set(cells))


def labels_in(cell: str, tags: bool = False) -> list[str]:
    """The classes in a cell: one, or those of a list. Spaces separate `tags`."""
    if cell.startswith("[") and cell.endswith("]"):  # a list, as JSON or pandas writes it
        return ["".join(found) for found in _QUOTED_OR_BARE.findall(cell[1:-1])]
    return cell.split() if tags else [cell]
