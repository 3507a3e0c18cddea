import io
import os
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cnnreg.errors import InputError, NotFoundError, UsageError
from cnnreg.images import MAX_BYTES
from cnnreg.service.batch import large_files
from cnnreg.service.batch.sources import Source
from tests.batch.support import assert_same, image, put, rows, score, sources, tar, undisturbed

pytestmark = pytest.mark.usefixtures("registry")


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
    monkeypatch.setattr(large_files._Blocks, "SIZE", 1000)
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
