"""The headers of an ordinary uncompressed tar archive, parsed at a tenth of tarfile's cost."""

import re
import struct
import zlib
from collections.abc import Callable

BLOCK = 512
FILE, FOLDER, END = b"0", b"5", b"end"
_LINKS = (b"1", b"2")
_PAX, _GNU_LONG_NAME = b"x", b"L"
_FIELDS = struct.Struct("100s24x12s12x8sc188x155s12x").unpack  # name, size, checksum, type, prefix
_ZEROS = bytes(BLOCK)
_LONGEST_EXTENSION = 2**16  # bytes of a long name or PAX header; tarfile reads longer ones
_UNUSUAL_RECORD = re.compile(rb" (?:size=|hdrcharset=|GNU\.sparse)")


def read_member(read_at: Callable[[int, int], bytes], offset: int) -> tuple[bytes, str, int, int] | None:
    """Read the type, name, start and size of the member at `offset`. None if it is damaged or unusual."""
    blocks = read_at(offset, 3 * BLOCK)  # enough for the usual extension and the header after it
    if blocks.startswith(_ZEROS):
        return END, "", offset, 0
    try:
        kind, name, size = _parse(blocks[:BLOCK])
        length = BLOCK
        if kind in (_PAX, _GNU_LONG_NAME) and size <= _LONGEST_EXTENSION:
            length = padded(size) + 2 * BLOCK
            if length > len(blocks):
                blocks = read_at(offset, length)
            extension = blocks[BLOCK : BLOCK + size]
            long_name = _pax_path(extension) if kind == _PAX else extension.partition(b"\0")[0]
            kind, name, size = _parse(blocks[length - BLOCK : length])
            name = long_name or name
    except ValueError, struct.error:
        return None
    if kind != FILE and (size or (kind != FOLDER and kind not in _LINKS)):
        return None
    return kind, name.decode(errors="surrogateescape"), offset + length, size


def padded(size: int) -> int:
    """Round a size up to whole blocks."""
    return size + -size % BLOCK


def _parse(block: bytes) -> tuple[bytes, bytes, int]:
    """One header's type, name and size."""
    name, size, checksum, kind, prefix = _FIELDS(block)
    # Adler-32's low half is a quick sum of bytes. The checksum counts its own field as spaces.
    total = ((zlib.adler32(block) - zlib.adler32(checksum)) & 0xFFFF) + 8 * ord(" ")
    size = int(size.rstrip(b"\0"), 8)
    if total != int(checksum.rstrip(b"\0 "), 8) or size < 0:
        raise ValueError("a damaged header")
    name = name.partition(b"\0")[0]
    return kind, prefix.partition(b"\0")[0] + b"/" + name if prefix[0] else name, size


def _pax_path(records: bytes) -> bytes:
    """The path in a PAX header, if it has one. Each record is `LENGTH KEY=VALUE` and a newline."""
    if _UNUSUAL_RECORD.search(records):
        raise ValueError("a record that changes how the member is read")
    path = b""
    while b" path=" in records:
        digits = records.partition(b" ")[0]
        if (length := int(digits)) <= len(digits):
            raise ValueError("a damaged record")
        key, _, value = records[len(digits) + 1 : length - 1].partition(b"=")
        path, records = value.rstrip(b"/") if key == b"path" else path, records[length:]
    return path
