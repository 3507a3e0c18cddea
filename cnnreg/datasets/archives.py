"""Unpacking a data set that comes as one zip or tar file, once, into the user's cache folder."""

import hashlib
import os
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

import filelock
from platformdirs import user_cache_path

from cnnreg.datasets.expansion import ExpansionLimit
from cnnreg.datasets.samples import Remark
from cnnreg.datasets.webdataset import opened_tar
from cnnreg.errors import InputError, first_line

_ROOM_LEFT = 2**28  # bytes that unpacking leaves free on the disk
_BLOCK = 4096  # bytes that even an empty file takes
_UTF_8_NAME = 0x800  # a zip member's flag; without it, zipfile reads the name's bytes as code page 437


def unpacked(archive: Path, remark: Remark) -> Path:
    """The folder that holds its content. A changed archive replaces what it left there before."""
    status = archive.stat()
    place = hashlib.sha256(bytes(archive.resolve())).hexdigest()[:8]
    home = user_cache_path("cnnreg") / "data" / f"{archive.name}-{place}"
    folder, partial = home / f"{status.st_size}-{status.st_mtime_ns}", home / "partial"
    home.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{home}.lock"):
        if not folder.is_dir():
            remark(f"Unpacking {archive} into {home}, which you may delete afterwards")
            shutil.rmtree(home, ignore_errors=True)
            partial.mkdir(parents=True)
            try:
                _extract(archive, partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def _extract(archive: Path, folder: Path) -> None:
    room = shutil.disk_usage(folder).free - _ROOM_LEFT
    limit = ExpansionLimit(archive)

    def claim(size: int) -> None:
        nonlocal room
        limit.claim(size + _BLOCK)
        room -= size + _BLOCK
        if room < 0:
            raise InputError(
                f"{archive} doesn't fit in {folder.parent}; unpack it elsewhere, and give that folder"
            )

    def checked(member: tarfile.TarInfo, destination: str) -> tarfile.TarInfo | None:
        claim(member.size)
        try:
            return tarfile.data_filter(member, destination)
        except tarfile.FilterError as error:
            raise InputError(f"{archive} is not safe to unpack: {error}") from None

    if archive.suffix.lower() != ".zip":
        with opened_tar(archive) as tar:
            tar.extractall(folder, filter=checked)
        return
    try:
        with zipfile.ZipFile(archive) as file:
            for member in file.infolist():
                claim(member.file_size)
                if not member.flag_bits & _UTF_8_NAME:  # macOS writes UTF-8 without saying so
                    member.filename = os.fsdecode(member.orig_filename.encode("cp437"))
                member.filename = member.filename.replace("\\", "/")  # as PowerShell wrote them
            file.extractall(folder, file.infolist())
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{archive} is damaged or cut short: {first_line(error)}") from None
    except RuntimeError as error:  # a password, or a compression that Python lacks
        raise InputError(
            f"can't unpack {archive}: {first_line(error)}; unpack it, and give the folder"
        ) from None
