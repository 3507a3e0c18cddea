"""WebDataset: tar shards in which `17.jpg` has its class in `17.cls`, `17.json` or `17.txt`."""

import json
import lzma
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

from braceexpand import braceexpand

from cnnreg.datasets.columns import CLASS_COLUMNS, labels_in
from cnnreg.datasets.expansion import ExpansionLimit
from cnnreg.datasets.names import class_of, is_container, split_in
from cnnreg.datasets.samples import Sample, Span, as_text
from cnnreg.datasets.spool import Spool
from cnnreg.errors import InputError, UsageError, first_line
from cnnreg.images import MAX_BYTES, is_junk
from cnnreg.tables import find_column, is_image_name

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MOST_SHARDS = 1_000_000
_LABEL_EXTENSIONS = ("cls", "class", "label", "cls.txt", "json", "txt")  # best first
_LONGEST_LABEL_FILE = 2**20  # bytes
_MEMBERS_INSPECTED = 2000
_SYNSET = re.compile(r"n[0-9]{8}")
_LONG_RANGE = re.compile(r"\{-?\d*[1-9]\d{7,}\.\.|\.\.-?\d*[1-9]\d{7,}")


class StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the archive's end, and would lose the rest silently."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from None


def expand_braces(pattern: str) -> list[str]:
    """The names that `train-{000..127}.tar` or `{train,val}.tar` stands for. A plain name gives itself."""
    try:
        names = (
            [] if _LONG_RANGE.search(pattern) else list(islice(braceexpand(pattern, False), MOST_SHARDS + 1))
        )
    except ValueError:  # its braces are not in pairs, so they are part of the name
        return [pattern]
    if not 0 < len(names) <= MOST_SHARDS:
        raise UsageError(f"{pattern} names more than {MOST_SHARDS:,} files; give their folder, or a glob")
    return names


@contextmanager
def opened_tar(path: Path) -> Iterator[tarfile.TarFile]:
    try:
        with tarfile.open(path, tarinfo=StrictHeader, encoding="utf-8") as archive:
            yield archive
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is damaged or cut short: {first_line(error).rstrip(':')}") from None


def is_webdataset(path: Path) -> bool:
    """Whether its first members include an image with a label file, as no archive of a folder has."""
    images, labelled = set(), set()
    with opened_tar(path) as archive:
        for member in islice(archive, _MEMBERS_INSPECTED):
            key, extension = _key_and_extension(member.name)
            if is_image_name(member.name):
                images.add(key)
            elif extension in _LABEL_EXTENSIONS:
                labelled.add(key)
            if extension == "cls" or (key in images and key in labelled):
                return True
    return False


def read_tar(path: Path, spool: Spool) -> list[Sample]:
    """Its images. One without a label file takes the name of its folder, or of a shard named by a synset."""
    images: dict[str, Span] = {}
    labels: dict[str, dict[str, str]] = {extension: {} for extension in _LABEL_EXTENSIONS}
    stated_splits: dict[str, str] = {}
    with opened_tar(path) as archive:
        in_place = type(archive.fileobj).__name__ == "BufferedReader"
        limit = ExpansionLimit(path)
        for member in archive:
            key, extension = _key_and_extension(member.name)
            if is_junk(member.name) or not (content := member.isfile() and archive.extractfile(member)):
                continue
            if is_image_name(member.name):
                whole = Span(str(path), member.offset_data, member.size)
                images[member.name] = whole if in_place else spool.add(content.read(MAX_BYTES + 1), limit)
            elif extension in labels:
                label, split = _label_and_split(content.read(_LONGEST_LABEL_FILE), extension)
                if label:
                    labels[extension][key] = label
                if split:
                    stated_splits[key] = split
    if len(set(labels["txt"].values())) > max(10, len(images) / 2):  # captions
        labels["txt"] = {}
    stated = {key: label for extension in reversed(labels) for key, label in labels[extension].items()}
    synset = found[0] if (found := _SYNSET.match(path.name)) else ""
    splits = {name: _split_of(name) for name in images}
    divided = len(set(splits.values()) - {""}) > 1
    samples, taken = [], set()
    for name in sorted(images, key=lambda name: (_key_and_extension(name)[0], len(name))):
        key, folder = _key_and_extension(name)[0], posixpath.basename(posixpath.dirname(name))
        if key in stated and key in taken:  # 17.depth.png beside 17.jpg
            continue
        taken.add(key)
        by_place = (
            "" if stated else synset if folder in ("", ".") or is_container(folder) else class_of(folder)
        )
        member_span = partial(spool.holding, images[name])
        split = stated_splits.get(key) or (splits[name] if divided else "")
        for label in labels_in(stated[key]) or [""] if key in stated else [as_text(by_place)]:
            samples.append(Sample(f"{path}::{name}", label, member=member_span, split=split))
    return samples


def _split_of(name: str) -> str:
    return next(
        (split for folder in name.split("/")[:-1] if is_container(folder) and (split := split_in(folder))), ""
    )


def _key_and_extension(name: str) -> tuple[str, str]:
    """Members belong together if their names agree up to the first dot."""
    folder, _, file = name.rpartition("/")
    stem, _, extension = file.partition(".")
    return f"{folder}/{stem}", extension.lower()


def _label_and_split(content: bytes, extension: str) -> tuple[str, str]:
    """What a label file states. Only JSON can state a split."""
    text, split = content.decode("utf-8-sig", errors="replace"), ""
    if extension == "json":
        try:
            record = dict(json.loads(text))
        except ValueError, TypeError, RecursionError:
            return "", ""
        text, split = _field(record, CLASS_COLUMNS), split_in(_field(record, ["split"]))
    return "" if text.strip() == "-1" else " ".join(text.split()), split


def _field(record: dict[str, object], names: Sequence[str]) -> str:
    at = find_column(list(record), names)
    return "" if at is None or (value := list(record.values())[at]) is None else str(value)
