"""Our tar reader, against tarfile."""

import io
import os
import random
import subprocess
import tarfile
from pathlib import Path

import pytest

from cnnreg.errors import ConflictError, InputError
from cnnreg.service.batch.shards import Shard
from tests.batch.support import image, put, tar

pytestmark = pytest.mark.usefixtures("registry")


def members_by_tarfile(path):
    with tarfile.open(path, encoding="utf-8") as archive:
        return [
            (member.name, archive.extractfile(member).read() if member.isfile() else None)
            for member in archive
            if not member.isdir()
        ]


def members_of(path):
    def content(read):
        try:
            return read()
        except InputError:
            return None

    return [(name, content(read)) for name, read in Shard(str(Path(path).absolute()))]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("unusual", [False, True])
def test_a_tar_reads_as_tarfile_reads_it(monkeypatch, format, unusual):
    rng = random.Random(format)
    stems = ["a", "café", os.fsdecode(b"caf\xe9"), "x path=y", "d" * 90 + "/" + "e" * 60, "f" * 94]
    if format != tarfile.USTAR_FORMAT:
        stems.append("long/" * 300)
    if not unusual and format == tarfile.PAX_FORMAT:
        del stems[2]  # it takes a record that names the character set
    with tarfile.open("s.tar", "w", format=format, encoding="utf-8") as archive:
        for number in range(100):
            member = tarfile.TarInfo(f"{rng.choice(stems)}{number:02}.jpg")
            member.type = rng.choice(
                [tarfile.REGTYPE] * 5 + [tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE]
            )
            if member.isdir():
                member.name = "folder.jpg"
            if unusual and number == 50:
                member.type = tarfile.AREGTYPE
            member.mtime, member.pax_headers = rng.choice([7, 7.5]), rng.choice([{}, {"comment": "9 path=z"}])
            member.size = rng.choice([1, 511, 512, 513, 5000]) * member.isfile()
            archive.addfile(member, io.BytesIO(rng.randbytes(member.size)))
    expected = members_by_tarfile("s.tar")
    if not unusual:
        monkeypatch.delattr(tarfile, "open")
    assert members_of("s.tar") == expected


@pytest.mark.parametrize("format", ["gnu", "oldgnu", "posix", "ustar", "v7"])
def test_so_does_one_from_gnu_tar(format):
    for name in ("p/a.jpg", "p/q/é.jpg", "p/z.jpg"):
        put(name, image(len(name)))
    os.truncate("p/q/é.jpg", 2**20)
    sparse = ["--sparse"] * (format in ("gnu", "posix"))
    subprocess.run(["tar", "-cf", "s.tar", f"--format={format}", "--sort=name", *sparse, "p"], check=True)
    assert members_of("s.tar") == members_by_tarfile("s.tar")
    assert len(members_of("s.tar")) == 3


def test_a_damaged_tar_header_is_noticed():
    put("s.tar", tar([("1.png", image(0)), ("2.png", image(1))]).replace(b"2.png", b"3.png"))
    with pytest.raises(InputError, match=r"the shard is damaged.*bad checksum"):
        members_of("s.tar")


def test_a_tar_that_changes_while_it_is_read_stops_the_job():
    put("s.tar", tar([("1.png", image(0))]))
    members = iter(Shard(str(Path("s.tar").absolute())))
    _, read = next(members)
    os.utime("s.tar", (1, 1))
    with pytest.raises(ConflictError, match="changed while it was being read"):
        read()
