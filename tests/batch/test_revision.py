import os
import random
import shutil
from pathlib import Path

import pytest

from cnnreg.errors import ConflictError, InputError
from cnnreg.service.batch import job, outputs, revision
from tests.batch.support import (
    assert_same,
    fill,
    image,
    interrupt,
    put,
    rows,
    score,
    sources,
    tar,
    undisturbed,
)
from tests.support import cnnreg, register_tiny

pytestmark = pytest.mark.usefixtures("registry")


@pytest.mark.parametrize("output", ["out.parquet", "out.jsonl", "out/"])
def test_update_scores_only_what_changed_and_equals_a_fresh_run(registry, photos, output):
    put("photos/same.tar", tar([("a.png", image(1)), ("a.png", image(2))]))
    put("photos/shrinks.tar", tar([("a.png", image(1)), ("b.png", image(2))]))
    score(output=output)
    put(photos[7], image(200))
    put("photos/000/000030b.png", image(201))
    put("photos/shrinks.tar", tar([("c.png", image(3))]))
    Path(photos[50]).unlink()
    register_tiny(registry, seed=1)

    summary = score(output=output, update=True)

    assert (summary.scored, summary.dropped, summary.model) == (3, 1, "tiny:1")
    assert_same(rows(output), undisturbed(suffix=Path(output).suffix or ".parquet", reference="tiny:1"))


def test_update_follows_a_list_into_a_new_order(photos):
    Path("list.txt").write_text("\n".join(photos[:50]))
    score("list.txt")
    random.Random(0).shuffle(listed := photos + photos[:2])
    Path("list.txt").write_text("\n".join(listed))
    put(photos[9], image(200))
    assert score("list.txt", update=True).scored == 11
    assert_same(rows(), undisturbed("list.txt"))


def test_an_updated_folder_may_have_many_parts(registry, monkeypatch):
    monkeypatch.setattr(outputs, "_GROUP_ROWS", 1)
    monkeypatch.setattr(outputs, "_GROUPS_PER_FILE", 2)
    monkeypatch.setattr("cnnreg.service.batch.units.TYPICAL_FILES", 500)
    fill("photos", 1)
    score(output="out")
    photos = fill("photos", 1100)
    score(output="out", update=True)
    assert len(list(Path("out").glob("part-*"))) == 2
    assert sources("out") == photos


def test_retry_scores_only_the_failures_and_keeps_every_other_row(photos):
    put(photos[5], bytes(len(image(5))))
    put(photos[6], b"still bad")
    put("photos/s.tar", tar([("a.png", image(1)), ("b.png", b"bad"), ("c.png", image(2))]))
    put("photos/t.tar", b"cut short")
    score()
    before, times = sources(), Path(photos[5]).stat()
    put(photos[5], image(5))
    os.utime(photos[5], ns=(times.st_atime_ns, times.st_mtime_ns))
    put("photos/t.tar", tar([("a.png", image(1)), ("b.png", image(2))]))
    expected = undisturbed()
    Path(photos[0]).unlink()
    put("photos/new.png", image(9))

    summary = score(retry_errors=True)

    assert (summary.scored, summary.errors, summary.dropped) == (5, 2, 0)
    assert sources()[:-2] == before[:-1]
    assert_same(rows(), expected)


def test_an_interrupted_update_leaves_the_old_output_and_carries_on(photos):
    score()
    old = Path("out.parquet").read_bytes()
    fill("photos/more", 60)
    interrupt(update=True)
    assert Path("out.parquet").read_bytes() == old
    assert score(update=True).scored <= 40
    assert_same(rows(), undisturbed())


def test_update_refuses_other_settings_and_an_edited_output(photos):
    score()
    with pytest.raises(ConflictError, match="has --top 5, not 2"):
        score(update=True, top=2)
    put("out.parquet", b"edited")
    with pytest.raises(ConflictError, match="not as cnnreg wrote it"):
        score(update=True)


def test_the_error_rate_of_a_revision_counts_the_rows_that_it_keeps(registry):
    put("photos/a.tar", tar((f"{number}.png", image(number)) for number in range(20)))
    score()
    put("photos/bad.png", b"bad")
    assert score(update=True, max_error_rate=0.1).errors == 1
    assert score(retry_errors=True, max_error_rate=0.1).errors == 1
    with pytest.raises(InputError, match="1 of 21 images failed"):
        score(retry_errors=True, max_error_rate=0.01)


@pytest.mark.parametrize("output", ["out.parquet", "out/"])
def test_an_update_that_would_drop_many_rows_stops_unless_allowed(output):
    fill("photos/here", 4)
    fill("photos/mounted", 36)
    score(output=output)
    before = rows(output)
    shutil.rmtree("photos/mounted")
    with pytest.raises(ConflictError, match=r"lose 36 of .* 40 good rows.*photos/mounted/.*--allow-loss"):
        score(output=output, update=True)
    assert rows(output) == before
    assert (
        "36 rows of deleted"
        in cnnreg("score", "tiny", "photos", "-o", output, "--update", "--allow-loss").stderr
    )
    assert rows(output) == before[:4]


def test_a_small_share_of_a_large_output_can_be_many_rows(photos, monkeypatch):
    score()
    for name in photos[:6]:
        Path(name).unlink()
    with monkeypatch.context() as patch:
        patch.setattr(revision, "LOSS_AT_MOST", 5)
        with pytest.raises(ConflictError, match="lose 6 of"):
            score(update=True)
    assert score(update=True).dropped == 6


def test_an_update_that_would_spoil_many_rows_stops_and_carries_on_once_they_are_mended(photos):
    Path("list.txt").write_text("\n".join(photos))
    score("list.txt")
    before = rows()
    for name in photos[:20]:
        put(name, b"")
    with pytest.raises(ConflictError, match=r"lose 20 of.*now fails"):
        score("list.txt", update=True)
    assert rows() == before
    fill("photos", 20)
    put(photos[0], b"corrupt")
    assert score("list.txt", update=True).errors == 1
    assert_same(rows(), undisturbed("list.txt"))


def test_a_shard_that_is_cut_short_counts_as_the_rows_that_it_loses():
    whole = tar((f"{number}.png", image(number)) for number in range(20))
    put("photos/a.tar", whole)
    score()
    put("photos/a.tar", whole[: len(whole) // 4])
    with pytest.raises(ConflictError, match=r"a\.tar' now fails"):
        score(update=True)


def test_listed_files_that_cannot_be_read_keep_their_rows(photos):
    put("photos/s.tar", tar([("a.png", image(1)), ("b.png", b"bad")]))
    Path("list.txt").write_text("\n".join([*photos, "photos/s.tar", photos[0]]))
    score("list.txt")
    before = rows()
    Path("photos").rename("away")
    for options in ({"update": True, "allow_loss": True}, {"update": True}, {"retry_errors": True}):
        assert score("list.txt", **options).unreadable == (61 if "update" in options else 1)
        assert rows() == before


def test_a_changed_file_that_cannot_be_read_keeps_its_row_until_it_can(photos):
    score()
    before = rows()
    Path(photos[0]).unlink()
    Path(photos[0]).symlink_to("nowhere")
    done = cnnreg("score", "tiny", "photos", "-o", "out.parquet", "--update", expect=3)
    assert "old rows kept for 1 unreadable file" in done.stderr
    assert rows() == before
    Path(photos[0]).unlink()
    put(photos[0], image(200))
    assert score(update=True).scored == 1
    assert_same(rows(), undisturbed())


@pytest.mark.parametrize(("name", "option"), [("a.png", "update"), ("s.tar", "retry_errors")])
def test_a_file_that_vanishes_after_it_was_listed_keeps_its_rows(name, option, monkeypatch):
    put("photos/a.png", image(1))
    put("photos/s.tar", tar([("a.png", image(1)), ("b.png", b"bad")]))
    score()
    before, cut = rows(), job.units.cut
    put("photos/a.png", image(2))

    def cut_then_remove(listing):
        listed = list(cut(listing))
        Path("photos", name).unlink()
        return listed

    monkeypatch.setattr(job.units, "cut", cut_then_remove)
    score(**{option: True})
    assert rows() == before
