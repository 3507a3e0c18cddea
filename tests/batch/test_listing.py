"""Walking folders: links, globs and permissions."""

import glob
import itertools
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest

from cnnreg.service.batch import units
from cnnreg.service.batch.sources import Source
from tests.batch.support import image, put, rows, score, tar
from tests.support import CNNREG

pytestmark = pytest.mark.usefixtures("registry")


def listed(source):
    return [file.name for file in Source(source)]


@pytest.fixture
def score_as_user():
    """Runs `score` in a process that file modes bind, even if the tests run as root."""
    unprivileged = []
    if os.geteuid() == 0:
        unprivileged = ["setpriv", "--inh-caps=-all", "--bounding-set=-dac_override,-dac_read_search"]
        if not shutil.which("setpriv") or subprocess.run([*unprivileged, "true"]).returncode:
            pytest.skip("root can't give up its right to read everything here")

    def run(source, *options, expect=3):
        command = [*unprivileged, *CNNREG, "score", "tiny", source, "-o", "out.parquet", *options]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == expect, done.stderr
        return done.stderr

    return run


@pytest.mark.parametrize("source", ["p", "p/*/**/*.*"])
def test_what_may_not_be_read_gets_an_error_row(score_as_user, source):
    for name in ("a/1.png", "closed/2.png", "lost+found/3.png", "shown/4.png", "shown/in/5.png", "z/6.png"):
        put(f"p/{name}", image(0))
    for name in ("p/a/s.parquet", "p/a/s.tar", "p/a/s.zip"):
        put(name, tar([("7.png", image(1))]))
        Path(name).chmod(0)
    for name, mode in [("closed", 0), ("lost+found", 0), ("shown", 0o644)]:
        Path("p", name).chmod(mode)
    score_as_user(source)
    assert {row["source"]: row["error"] for row in rows()} == {
        "p/a/1.png": None,
        "p/a/s.parquet": "the shard can't be read: Permission denied",
        "p/a/s.tar": "the shard can't be read: Permission denied",
        "p/a/s.zip": "the shard can't be read: Permission denied",
        "p/closed/": "the folder can't be listed: Permission denied",
        "p/shown/4.png": "the file can't be read: Permission denied",
        "p/shown/in/": "the folder can't be listed: Permission denied",
        "p/z/6.png": None,
    }


def test_a_source_that_may_not_be_listed_stops_the_job(score_as_user):
    put("p/1.png", image(0))
    Path("p").chmod(0)
    assert "Permission denied" in score_as_user("p", expect=1)


def test_an_update_keeps_the_rows_of_a_subfolder_that_may_no_longer_be_listed(score_as_user):
    for seed, name in enumerate(["p/a.png", "p/b/1.png", "p/b/deep/2.png", "p/b0.png", "p/b1.png"]):
        put(name, image(seed))
    score("p")
    before = rows()[:-1]
    Path("p/b1.png").unlink()
    Path("p/b").chmod(0)
    for _ in range(2):
        assert "old rows kept for 2 unreadable files" in score_as_user("p", "--update")
        assert [row for row in rows() if row["source"] != "p/b/"] == before
    Path("p/b").chmod(0o755)
    assert score("p", update=True).scored == 0
    assert rows() == before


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
