"""Finding the images that a table names by an id, a bare name or part of a path."""

import filecmp
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from cnnreg.datasets.folders import files_below
from cnnreg.datasets.names import is_overlay, split_in
from cnnreg.errors import InputError
from cnnreg.images import has_image_extension
from cnnreg.tables import beside

_NAMES_TRIED = 100  # at their stated paths, before a search

Key = tuple[str, ...]  # the end of a path, without what spreadsheets and file systems change
Matches = dict[str, list[str]]  # files, by the folder from which the listed name leads to them


def lead_to_files(folder: str, names: Sequence[str]) -> bool:
    """Whether the names are paths from the table's folder, so that nothing needs finding."""
    tried = names[:: max(1, len(names) // _NAMES_TRIED)]
    return any(os.path.isfile(beside(folder, name)) for name in tried if name)  # noqa: PTH113 (never raises)


class ImageFinder:
    """Searches the images below `root`, which it lists once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._indices: dict[int, dict[Key, list[str]]] = {}  # by the number of a path's last components

    @cached_property
    def images(self) -> list[str]:
        return list(files_below(self.root))

    def find(
        self, table: str, names: Sequence[str], split: str, labels: Sequence[str] = (), *, moved: bool = False
    ) -> list[str | None]:
        """Each name's file, or None.

        One choice of folders serves all names, so a missing `train/7.jpg` never becomes `test/7.jpg`.
        With `moved`, the names may start with folders that exist only where the table was written.
        """
        keys = [_key(name) for name in names]
        for dropped in range(max(map(len, keys), default=0) if moved else 1):
            matches = [self._matches(key[dropped:]) for key in keys]
            if 2 * sum(map(bool, matches)) >= len(names):
                break
        else:
            return [None] * len(names)
        split = split or "train"
        of_split = cache(lambda folder: split in map(split_in, self._names_in(folder)))
        for at, label in enumerate(labels):  # cat/1.jpg and dog/1.jpg are told apart by their rows' classes
            own = {folder: files for folder, files in matches[at].items() if folder.endswith(f"/{label}")}
            # But a row of val.csv means val/1.jpg before train/cat/1.jpg.
            if own and any(map(of_split, own)) == any(map(of_split, matches[at])):
                matches[at] = own
        chosen = self._choose_folders(table, matches, split)
        return [
            next((_one_file(table, name, files) for folder, files in found.items() if folder in chosen), None)
            for name, found in zip(names, matches, strict=True)
        ]

    def _names_in(self, folder: str) -> list[str]:
        return folder.removeprefix(f"./{self.root}").split("/")

    def _matches(self, key: Key) -> Matches:
        if not key:
            return {}
        if len(key) not in self._indices:
            index = self._indices[len(key)] = defaultdict(list)
            for image in self.images:
                index[_key(image)[-len(key) :]].append(image)
        matches: Matches = {}
        for image in self._indices[len(key)].get(key, ()):
            matches.setdefault(f"./{image}".rsplit("/", len(key))[0], []).append(image)
        return matches

    def _choose_folders(self, table: str, matches: Sequence[Matches], split: str) -> set[str]:
        """The folders that hold the names, without those that hold only their namesakes."""
        counts = Counter(folder for found in matches for folder in found)
        most = max(counts.values(), default=0)

        def merit(folder: str) -> tuple[bool, bool, int]:
            names = self._names_in(folder)
            of_split = split in map(split_in, names) and 2 * counts[folder] >= most
            return not any(map(is_overlay, names)), of_split, counts[folder]

        merits, beaten = {folder: merit(folder) for folder in counts}, set[str]()
        for found in matches:
            best, *others = sorted(found, key=merits.__getitem__, reverse=True) or [""]
            for other in others:
                if other not in beaten and merits[other][:2] == merits[best][:2]:
                    first, second = found[best][0], found[other][0]
                    # Two sizes of one collection, say: each folder has most of the names.
                    if 2 * counts[other] >= counts[best] and not filecmp.cmp(first, second, shallow=False):
                        raise _ambiguous(table, first, second)
                beaten.add(other)
        return set(counts) - beaten


def _one_file(table: str, name: str, files: list[str]) -> str:
    """Of `7.jpg`, `7.png` and `007.jpg` in one folder, the one that is spelled as listed."""
    if len(files) > 1:
        last = name.rpartition("/")[2]
        exact = [file for file in files if last in (Path(file).name, Path(file).stem)]
        if len(exact) != 1:
            raise _ambiguous(table, *(exact or files)[:2])
        return exact[0]
    return files[0]


def _ambiguous(table: str, *files: str) -> InputError:
    return InputError(f"a row of {table} could mean {' or '.join(files)}; list each image's whole path")


def _key(path: str) -> Key:
    if not path.isascii():
        path = unicodedata.normalize("NFC", path)
    *folders, name = [each for each in path.casefold().split("/") if each not in ("", ".", "..")] or [""]
    stem = name.rpartition(".")[0] if has_image_extension(name) else name
    number = stem.removesuffix(".0")
    return (*folders, number.lstrip("0") if number.isdigit() else stem) if name else ()
