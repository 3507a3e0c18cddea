import errno
import glob
import io
import itertools
import os
import pickle
import random
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cnnreg.errors import ConflictError, InputError, NotFoundError, UnavailableError, UsageError
from cnnreg.images import MAX_BYTES
from cnnreg.service.batch import storage, units
from cnnreg.service.batch.disk import Disk
from cnnreg.service.batch.shards import Shard
from cnnreg.service.batch.sources import Source
from tests.batch.support import assert_same, image, put, rows, score, sources, tar, undisturbed

pytestmark = pytest.mark.usefixtures("registry")

REAL_PAUSES = storage.RETRY_PAUSES


def forbid(monkeypatch, name):
    """Refuse to open a file or folder, as its mode would if the tests didn't run as root."""

    def guarded(real):
        def call(path, *arguments, **options):
            if not isinstance(path, int) and Path(path).name == name:
                raise PermissionError(errno.EACCES, "Permission denied")
            return real(path, *arguments, **options)

        return call

    for owner, function in [(os, "scandir"), (os, "open"), (Path, "open")]:
        monkeypatch.setattr(owner, function, guarded(getattr(owner, function)))


def listed(source):
    return [file.name for file in Source(source)]


def test_a_folder_is_walked_in_the_order_of_s3_keys_and_clutter_is_counted():
    wanted = ["p/a.b/x.JPG", "p/a.png", "p/a/deep/y.Jpeg", "p/a0.webp"]
    for name in [*wanted, "p/.DS_Store", "p/._a.png", "p/a/Thumbs.db", "p/notes.txt", "p/__MACOSX/z.png"]:
        put(name, image(0))
    Path("p/a/circle").symlink_to("..")

    summary = score("./p/")

    assert sources() == wanted == sorted(wanted)
    assert (summary.images, summary.errors, summary.passed_over) == (4, 0, 5)


def test_each_bad_file_is_an_error_row_among_good_ones():
    for name, content in {"a.png": image(0), "b.png": b"", "c.png": b"text", "d.png": image(1)[:99]}.items():
        put(f"p/{name}", content)
    Path("p/e.png").symlink_to("nowhere")
    os.mkfifo("p/f.png")
    put("p/g.png", b"")
    os.truncate("p/g.png", MAX_BYTES + 1)
    put("p/h.png", image(2))

    assert score("p").errors == 6
    errors = [row["error"] for row in rows()]
    assert [error is None for error in errors] == [True, *[False] * 6, True]
    assert ("empty" in errors[1], "No such file" in errors[4], "64 MiB" in errors[6]) == (True,) * 3


def test_a_name_that_is_not_utf_8_is_scored_and_can_be_updated():
    put(os.fsdecode(b"p/caf\xe9.png"), image(0))
    put("p/café.png", image(0))
    assert score("p", "out.jsonl").errors == 0
    assert sources("out.jsonl") == ["p/café.png", r"p/caf\xe9.png"]
    assert score("p", "out.jsonl", update=True).scored == 0


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("p/*.png", ["p/a.png"]),
        ("p/**/*.png", ["p/[x]/c.png", "p/a.png", "p/q/r/d.png"]),
        ("*/?.*", ["p/a.png", "p/b.jpg"]),
        ("p/[x]", ["p/[x]/c.png"]),
        ("p/b.jpg", ["p/b.jpg"]),
    ],
)
def test_globs(pattern, expected):
    for name in ("p/a.png", "p/b.jpg", "p/[x]/c.png", "p/q/r/d.png"):
        put(name, image(0))
    score(pattern)
    assert sources() == expected


@pytest.mark.parametrize(
    "text",
    [
        "../p/b, 2.png\n../p/a.png\n",
        '\ufeffHoliday photos;\r\n\r\nid;path\r\n1;"../p/b, 2.png"\r\n;\r\n2;..\\p\\a.png\r\n',
        "path\tlabel\n../p/b, 2.png\tcat\n../p/a.png\tdog",
    ],
)
def test_lists_keep_their_order_and_start_from_their_own_folder(text):
    put("p/a.png", image(0))
    put("p/b, 2.png", image(1))
    put("lists/list.csv", text.encode())
    score("lists/list.csv")
    assert sources() == ["../p/b, 2.png", "../p/a.png"]
    assert_same(rows(), undisturbed("p")[::-1], "source")


def test_every_row_of_a_list_is_answered():
    put("a.png", image(0))
    put("list.csv", b"path,id\na.png,1\ngone.png,2\n,3\nftp://127.0.0.1/a.png,4\ngone.tar,5\na.png,6\n")
    score("list.csv")
    assert sources()[:3] == ["a.png", "gone.png", "list.csv, line 4"]
    assert [row["error"] is None for row in rows()] == [True, False, False, False, False, True]


def test_the_column_of_a_list_can_be_named():
    put("big.png", image(0))
    put("list.csv", b"path,Original\nsmall.png,big.png\n")
    score("list.csv", column="Original")
    assert sources() == ["big.png"]
    with pytest.raises(UsageError, match="it has path, Original"):
        score("list.csv", "other.csv", column="url")


def test_a_list_is_not_read_to_its_end_before_its_first_file_is_given():
    put("list.txt", b"a.png\n" * 100_000 + b"\xff")
    files = iter(Source("list.txt"))
    assert next(files).name == "a.png"
    with pytest.raises(InputError, match="UTF-8"):
        list(files)


def _zip(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return file.getvalue()


def _parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO(), row_group_size=7)
    return file.getvalue()


def _hugging_face(members):
    return _parquet(image=[{"bytes": content, "path": name} for name, content in members if "png" in name])


@pytest.mark.parametrize(
    ("name", "pack", "passed_over"),
    [
        ("s.tar", tar, 120),
        ("s.TAR.GZ", lambda members: tar(members, "w:gz"), 120),
        ("s.zip", _zip, 120),
        ("s.parquet", _hugging_face, 0),
    ],
)
def test_a_shard_gives_the_rows_of_its_files(photos, monkeypatch, name, pack, passed_over):
    monkeypatch.setattr(storage._Blocks, "SIZE", 1000)
    members = []
    for at, photo in enumerate(photos):
        members += [(photo, Path(photo).read_bytes()), (f"{at}.cls", b"3"), (f"._{at}.jpg", b"fork")]
    put(name, pack(members))

    assert score(name).passed_over == passed_over
    assert sources() == [f"{name}::{photo}" for photo in photos]
    assert_same(rows(), undisturbed(), "source", "stamp", "shard", "member")


@pytest.mark.parametrize("beyond_third_header", [0, 100, 600])
def test_a_tar_that_was_cut_short_says_so(beyond_third_header):
    members = [(f"{number}.png", image(number)) for number in range(4)]
    third = tar(members).index(b"2.png")
    put("s.tar", tar(members)[: third + beyond_third_header])
    score("s.tar")
    assert [row["error"] for row in rows()[:2]] == [None, None]
    assert rows()[-1]["source"] == "s.tar"
    assert "cut short" in rows()[-1]["error"]


def test_a_folder_may_mix_images_shards_broken_shards_and_other_tables():
    put("p/0.png", image(0))
    put("p/1.parquet", _parquet(caption=["a cat"]))
    put("p/1.tar", tar([("a.png", image(1)), ("b.png", b"bad")]))
    put("p/2.parquet", _parquet(jpg=[image(2), None], hash=[b"1", b"2"]))
    for suffix in ("parquet", "tar", "zip"):
        put(f"p/3.{suffix}", b"not a shard")
    put("p/4.png", image(3))

    assert score("p").passed_over == 1
    assert [(row["source"][2:], row["error"] is None) for row in rows()] == [
        *[("0.png", True), ("1.tar::a.png", True), ("1.tar::b.png", False)],
        *[("2.parquet::0", True), ("2.parquet::1", False)],
        *[("3.parquet", False), ("3.tar", False), ("3.zip", False), ("4.png", True)],
    ]


def test_parquet_with_two_unknown_columns_of_bytes_asks_which():
    put("s.parquet", _parquet(left=[b"bad"], right=[image(0)]))
    with pytest.raises(UsageError, match="left, right; name the images with --column"):
        score("s.parquet")
    assert score("s.parquet", column="right").errors == 0


@pytest.mark.parametrize("output", ["photos/out.parquet", "photos/out/", "photos/out.csv"])
def test_an_output_inside_its_source_is_not_part_of_it(photos, output):
    score(output=output)
    summary = score(output=output, update=True)
    assert (summary.images, summary.scored, summary.passed_over) == (60, 0, 0)


def test_a_source_without_images_makes_no_output():
    put("p/notes.txt", b"")
    with pytest.raises(InputError, match="no images in p; 1 other"):
        score("p")
    with pytest.raises(NotFoundError, match="no file or folder q"):
        score("q")
    assert not Path("out.parquet").exists()


@pytest.mark.parametrize("source", ["p", "p/*/*.png", "p/**/*.png"])
def test_a_subfolder_that_cannot_be_listed_is_an_error_row(monkeypatch, source):
    for name in ("p/a/1.png", "p/closed/2.png", "p/lost+found/3.png", "p/z/4.png"):
        put(name, image(0))
    forbid(monkeypatch, "closed")
    forbid(monkeypatch, "lost+found")
    score(source)
    assert [(row["source"], row["error"]) for row in rows()] == [
        ("p/a/1.png", None),
        ("p/closed/", "the folder can't be listed: Permission denied"),
        ("p/z/4.png", None),
    ]
    with pytest.raises(UnavailableError, match="Permission denied"):
        listed("p/closed")


@pytest.mark.parametrize("name", ["s.tar", "s.zip", "s.parquet"])
def test_so_is_a_shard_that_cannot_be_opened(monkeypatch, name):
    put("p/a.png", image(0))
    put(f"p/{name}", tar([("b.png", image(1))]))
    forbid(monkeypatch, name)
    score("p")
    assert [row["error"] for row in rows()] == [None, "the shard can't be read: Permission denied"]


def test_folders_that_all_link_to_each_other_are_listed_at_most_twice():
    for number in range(12):
        put(f"p/{number}/{number}.png", b"")
    for here, there in itertools.permutations(range(12), 2):
        Path(f"p/{here}/to-{there}").symlink_to(f"../{there}")
    names = [file.name for file in itertools.islice(Source("p"), 1000)]
    assert {f"p/{number}/{number}.png" for number in range(12)} <= set(names)
    assert len(names) <= 24


def test_links_that_make_no_circle_are_all_followed():
    put("elsewhere/a.png", b"")
    put("p/2024/b.png", b"")
    Path("p/2024/raw").symlink_to("../../elsewhere")
    Path("p/latest").symlink_to("2024")
    assert listed("p") == ["p/2024/b.png", "p/2024/raw/a.png", "p/latest/b.png", "p/latest/raw/a.png"]


@pytest.mark.parametrize(
    ("pattern", "folders"),
    [("p/a*/x/*.png", 5), ("p/[!a]*/**/1.png", 4), ("p/*/y/**", 7), ("p/a?/*.png", 3), ("p/**/x/0.png", 10)],
)
def test_a_glob_looks_only_where_it_can_match(monkeypatch, pattern, folders):
    for parts in itertools.product(["a1", "a2", "b1"], ["", "x", "y"], ["0.png", "1.png"]):
        put(Path("p", *parts), b"")
    expected = sorted(name for name in glob.glob(pattern, recursive=True) if name.endswith("png"))  # noqa: PTH207
    opened, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: opened.append(path) or scandir(path))
    assert (listed(pattern), len(opened)) == (expected, folders)


def test_units_keep_the_keys_that_released_ledgers_hold():
    for number in range(12):
        put(name := f"p/é{number}.{'tar' if number == 5 else 'png'}", bytes(number))
        os.utime(name, ns=(0, 10**18 + number))
    cut = list(units.cut(map(units.Wanted, Source("p"))))
    assert [unit.key for unit in cut] == [
        "d91a0efbac2f9fb4c77f9366",
        "46f775f20f91eb1301f0b9e3",
        "a65781d348047f240a580533",
        "ee7669c255b9916c3d99928b",
    ]
    assert pickle.loads(pickle.dumps(cut)) == cut


def test_retries_are_spread_and_outlast_a_restart_once_the_store_has_answered(monkeypatch):
    def pauses_until_it_gives_up(disk):
        pauses = []
        with monkeypatch.context() as patch:
            patch.setattr(storage.time, "sleep", pauses.append)
            patch.setattr(os, "fstat", lambda _: os.read(-1, 1))
            with pytest.raises(UnavailableError):
                disk.read_image("a.png")
        return pauses

    monkeypatch.setattr(storage, "RETRY_PAUSES", REAL_PAUSES)
    put("a.png", image(0))
    disk = Disk()
    assert sum(pauses_until_it_gives_up(disk)) < 25
    disk.read_image("a.png")
    first, second = pauses_until_it_gives_up(disk), pauses_until_it_gives_up(disk)
    assert min(sum(first), sum(second)) > 60
    assert not set(first) & set(second)


def test_a_read_that_is_still_retrying_does_not_hold_up_the_exit():
    script = (
        "import time; from cnnreg.service.batch.streams import ahead; next(ahead(time.sleep, [0, 600], 2))"
    )
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0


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
