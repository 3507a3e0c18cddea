"""Files that hold many images: tar, zip and Parquet, read in place, and arrays of pixels."""

import tarfile
import zipfile
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cnnreg.datasets.arrays import ARRAY_SUFFIXES, reader_of
from cnnreg.datasets.parquet import Cells, ImageTable
from cnnreg.datasets.webdataset import StrictHeader
from cnnreg.errors import CnnregError, InputError, UnavailableError
from cnnreg.images import has_image_extension, is_junk
from cnnreg.images.limits import check_length
from cnnreg.service.batch import tar
from cnnreg.service.batch.large_files import LargeFile, open_large
from cnnreg.storage import S3, describe
from cnnreg.tables import SHARD_SUFFIXES

_SUFFIXES = (*SHARD_SUFFIXES, *ARRAY_SUFFIXES)

# A name, and a way to get the content that works until the next member is taken.
Member = tuple[str, Callable[[], bytes]]


def is_shard(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


class Shard:
    """Its images, in stored order. Damage ends them with an `InputError`."""

    def __init__(self, path: str, column: str | None = None, keep: Sequence[str] = ()) -> None:
        self.passed_over = 0
        self.cells: Cells = ()  # the last member's, in the columns to `keep` of a Parquet file
        self._path, self._column, self._keep = path, column, keep

    def __iter__(self) -> Generator[Member]:
        suffix = self._path.lower().rpartition(".")[2]
        members = {"zip": self._zip, "parquet": self._parquet}.get(suffix, self._tar)
        if self._path.lower().endswith(ARRAY_SUFFIXES):
            members = self._array
        with open_large(self._path) as file:
            try:
                yield from members(file)
            except Exception as error:
                raise _damage("the shard", error) from None

    def _wanted(self, name: str) -> bool:
        wanted = has_image_extension(name) and not is_junk(name)
        self.passed_over += not wanted
        return wanted

    def _tar(self, file: LargeFile) -> Iterator[Member]:
        offset, read_at = 0, file.read_at
        while member := tar.read_member(read_at, offset):
            kind, name, start, size = member
            if kind == tar.END:
                return
            if kind != tar.FOLDER and self._wanted(name):
                yield name, partial(_read, size, read_at, start) if kind == tar.FILE else _refuse_link
            offset = start + tar.padded(size)
        yield from self._unusual_tar(file, offset)

    def _unusual_tar(self, file: LargeFile, offset: int) -> Iterator[Member]:
        """The members from `offset` on, by tarfile, which knows compression and every kind of header."""
        file.seek(offset)
        mode: Any = "r:" if offset else "r:*"
        archive: Any
        with tarfile.open(fileobj=file, mode=mode, tarinfo=StrictHeader, encoding="utf-8") as archive:
            while member := archive.next():
                archive.members.clear()  # tarfile would keep every header
                if member.isdir() or not self._wanted(member.name):
                    continue
                if member.isfile():
                    yield member.name, partial(_read, member.size, _from_tar, archive, member)
                else:
                    yield member.name, _refuse_link

    def _zip(self, file: LargeFile) -> Iterator[Member]:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if not member.is_dir() and self._wanted(member.filename):
                    yield member.filename, partial(_read, member.file_size, _from_zip, archive, member)

    def _parquet(self, file: LargeFile) -> Iterator[Member]:
        table = ImageTable(file, self._path, self._column)
        if table.images is None:  # such as the metadata beside WebDataset shards, or another job's scores
            self.passed_over += 1
            return
        for name, content, cells in table.rows(self._keep):
            self.cells = cells
            yield name, partial(bytes, content)

    def _array(self, file: LargeFile) -> Iterator[Member]:
        """By the file's path, as its labels lie in other files."""
        if self._path.startswith(S3) or not (read := reader_of(Path(self._path))):
            raise InputError("arrays of pixels are read only from a disk, under their published names")
        for row, sample in enumerate(read(Path(self._path))):
            yield str(row), sample.read


def _from_tar(archive: Any, member: tarfile.TarInfo, size: int) -> bytes:
    archive.fileobj.seek(member.offset_data)  # extractfile costs more than the read
    file = archive.extractfile(member) if member.issparse() else archive.fileobj
    content: bytes = file.read(size)
    return content


def _from_zip(archive: zipfile.ZipFile, member: zipfile.ZipInfo, size: int) -> bytes:
    with archive.open(member) as file:
        return file.read(size)


def _read(size: int, extract: Callable[..., bytes], *place: object) -> bytes:
    """Read a member by `extract(*place, size)`, if it is within the limit."""
    check_length(size)
    try:
        content = extract(*place, size)
        if len(content) < size:
            raise EOFError("unexpected end of data")
        return content
    except Exception as error:
        raise _damage("the member", error) from None


def _refuse_link() -> bytes:
    raise InputError("this is a link; pack the file itself (tar -h)")


def _damage(what: str, error: Exception) -> Exception:
    """Faults of the storage arrive as `CnnregError`s, so whatever else a parser raises is the file's."""
    if isinstance(error, UnavailableError) and isinstance(error.__cause__, PermissionError):
        return InputError(f"{what} can't be read: {describe(error.__cause__)}")
    if isinstance(error, CnnregError | MemoryError):
        return error
    return InputError(f"{what} is damaged, cut short or encrypted: {describe(error)}")
