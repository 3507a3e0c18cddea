"""Files that hold many images: tar, zip and Parquet, read in place."""

import tarfile
import zipfile
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from cnnreg.errors import CnnregError, InputError, UnavailableError, UsageError, listing
from cnnreg.images import has_image_extension, is_junk
from cnnreg.images.limits import check_length
from cnnreg.service.batch import tar
from cnnreg.service.batch.storage import LargeFile, describe, store_for
from cnnreg.tables import SHARD_SUFFIXES

_IMAGE_COLUMNS = ("image.bytes", "image", "img.bytes", "img", "jpg", "bytes", "content", "data")
_NAME_COLUMNS = ("path", "file", "filename", "file_name", "name", "key", "id")
_BATCH_ROWS, _BATCH_BYTES = 32, 16 * 2**20

# A name, and a way to get the content that works until the next member is taken.
Member = tuple[str, Callable[[], bytes]]


def is_shard(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


class Shard:
    """Its images, in stored order. Damage ends them with an `InputError`."""

    def __init__(self, path: str, column: str | None = None) -> None:
        self.passed_over = 0
        self._path, self._column = path, column

    def __iter__(self) -> Generator[Member]:
        suffix = self._path.lower().rpartition(".")[2]
        members = {"zip": self._zip, "parquet": self._parquet}.get(suffix, self._tar)
        with store_for(self._path).open(self._path) as file:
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
        with tarfile.open(fileobj=file, mode=mode, tarinfo=_StrictHeader, encoding="utf-8") as archive:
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
        table = pq.ParquetFile(file, buffer_size=16 * 2**20, pre_buffer=False)
        schema = table.schema_arrow.empty_table().flatten().schema
        images = self._image_column(schema)
        if images is None:  # such as the metadata beside WebDataset shards, or another job's scores
            self.passed_over += 1
            return
        candidates = (images.removesuffix("bytes") + "path", *_NAME_COLUMNS)
        names = [name for name in candidates if name in schema.names and name != images][:1]
        number = 0
        for batch in table.iter_batches(
            _batch_rows(table.metadata), columns=[images, *names], use_threads=False
        ):
            columns = pa.Table.from_batches([batch]).flatten().to_pydict()
            for at, content in enumerate(columns[images]):
                name = columns[names[0]][at] if names else None
                yield str(number + at if name is None else name), partial(bytes, content or b"")
            number += len(batch)

    def _image_column(self, schema: pa.Schema) -> str | None:
        kinds = (pa.binary(), pa.large_binary(), pa.binary_view())
        binary: list[str] = [field.name for field in schema if field.type in kinds]
        if not binary or (len(binary) == 1 and not self._column):
            return binary[0] if binary else None
        wanted = (self._column, f"{self._column}.bytes") if self._column else _IMAGE_COLUMNS
        for name in wanted:
            if name in binary:
                return name
        raise UsageError(f"{self._path} has bytes in {listing(binary)}; name the images with --column")


def _batch_rows(metadata: pq.FileMetaData) -> int:
    """How many rows to read at once: fewer where they are large."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
    return int(min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + row_bytes)))


class _StrictHeader(tarfile.TarInfo):
    """tarfile takes a missing or damaged header for the archive's end, and would lose the rest silently."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from None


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
