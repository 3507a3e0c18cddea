import errno
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cnnreg.errors import ConflictError, InputError, IntegrityError, UnavailableError, UsageError
from cnnreg.registry import aliases
from cnnreg.service.batch import job, scorer, units
from cnnreg.service.batch.ledger import Part, longest_chain
from cnnreg.service.batch.sources import File
from cnnreg.storage.disk import Disk
from tests.batch.support import (
    assert_same,
    fill,
    image,
    interrupt,
    parts,
    put,
    rows,
    score,
    sources,
    start,
    tar,
    undisturbed,
)
from tests.serving import eventually
from tests.support import CNNREG, cnnreg, register_tiny

pytestmark = pytest.mark.usefixtures("registry")


def _score_in_small_parts(folder, environment):
    os.chdir(folder)
    os.environ.update(environment)
    units.TYPICAL_FILES, scorer.PART_ROWS = 64, 25
    score(overwrite=True)


@pytest.mark.slow
def test_twenty_kills_at_random_points_change_nothing(monkeypatch):
    monkeypatch.setattr(units, "TYPICAL_FILES", 64)
    put(fill("photos", 600)[99], b"bad")
    put("photos/000.tar", tar((f"{number}.png", image(number % 101)) for number in range(400)))
    expected, output = undisturbed(), Path("out.parquet")
    context = multiprocessing.get_context("forkserver")  # so that time goes on the job, not on imports
    context.set_forkserver_preload(["pytest", "hypothesis", "onnx", "sqlalchemy", "alembic", job.__name__])
    chance, kills = random.Random(0), 0

    while kills < 20:
        target = len(parts()) + chance.randrange(5)
        process = context.Process(target=_score_in_small_parts, args=(Path.cwd(), dict(os.environ)))
        process.start()
        eventually(lambda: len(parts()) >= target or not process.is_alive())  # noqa: B023
        time.sleep(chance.uniform(0, 0.02))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        kills += process.exitcode != 0
        if output.exists():  # it got through, so check it and go round again
            assert_same(rows(), expected)
            output.unlink()
            shutil.rmtree(".out.parquet.cnnreg")

    stored = len(parts())
    summary = score(overwrite=True)
    assert_same(rows(), expected)
    assert summary.scored <= 1000 - stored


@pytest.mark.parametrize("output", ["out.jsonl", "out/"])
@pytest.mark.parametrize("flag", ["overwrite", "update"])
def test_a_crash_before_any_write_rename_or_removal_is_recovered(monkeypatch, output, flag):
    photos, steps = fill("photos", 2), itertools.count()

    def crashing(operation):
        def attempt(*arguments):
            if next(steps) >= fatal:
                raise KeyboardInterrupt
            return operation(*arguments)

        return attempt

    for fatal in itertools.count():
        score(output=output, overwrite=True)
        before, steps = list(photos), itertools.count()
        photos += fill(f"photos/new{fatal:02}", 1)
        with monkeypatch.context() as patch:
            for name in ("writing", "move", "remove", "remove_folder"):
                patch.setattr(Disk, name, crashing(getattr(Disk, name)))
            try:
                score(output=output, **{flag: True})
                break
            except KeyboardInterrupt:
                pass
        if output == "out.jsonl" or Path("out/_SUCCESS").exists():
            assert sources(output) in (before, photos)
        score(output=output, **{flag: True})
        assert sources(output) == photos
    assert fatal > 8


def test_ctrl_c_stops_the_command_and_a_second_job_is_refused_meanwhile():
    put("a.png", image(0))
    Path("list.txt").write_text("a.png\n" * 200_000)
    with start("tiny", "list.txt", "-o", "out.csv") as process:
        try:
            eventually(parts)
            with pytest.raises(ConflictError, match="another job is writing"):
                score("list.txt", "out.csv", overwrite=True)
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, "carries on" in said, "Traceback" in said) == (130, True, False)
    assert parts()
    assert not Path("out.csv").exists()


INTERRUPT_WITH_A_LOCK_HELD = """
import signal, sys
from concurrent.futures import Future
from cnnreg.cli.main import main

def press_ctrl_c(frame, event, _):
    if event == "c_return" and frame.f_code.co_name == "__enter__":
        caller = frame.f_back
        if caller.f_code is Future.result.__code__ and caller.f_locals["self"]._state != "FINISHED":
            signal.raise_signal(signal.SIGINT)

sys.setprofile(press_ctrl_c)
main()
"""


@pytest.mark.slow
def test_ctrl_c_stops_the_command_even_if_it_leaves_a_lock_held():
    fill("photos", 200)
    command = [sys.executable, "-c", INTERRUPT_WITH_A_LOCK_HELD, "score", "tiny", "photos", "-o", "out.csv"]
    stopped = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (stopped.returncode, "carries on" in stopped.stderr) == (130, True)
    assert score(output="out.csv").images == 200


def test_a_part_that_was_stored_empty_is_scored_again(monkeypatch):
    monkeypatch.setattr(scorer, "PART_ROWS", 10)
    photos = fill("photos", 60)
    interrupt(output="out/")
    min(Path().rglob("*.part")).write_bytes(b"")
    score(output="out/")
    assert sources("out/") == photos


def test_a_full_disk_stops_the_job_and_costs_no_work():
    fill("photos", 600)
    # Not preexec_fn, which can deadlock beside threads; and no bytecode, which the limit would cut short.
    cramped = ["bash", "-c", 'ulimit -f 100; PYTHONDONTWRITEBYTECODE=1 exec "$@"', "-", *CNNREG]
    full = subprocess.run([*cramped, "score", "tiny", "photos", "-o", "out.jsonl"], capture_output=True)
    assert (full.returncode, b"Traceback" in full.stderr) == (1, False)
    assert b"can't write out.jsonl: File too large" in full.stderr
    assert not Path("out.jsonl").exists()
    assert (
        "600 images, 0 errors. This run scored 0"
        in cnnreg("score", "tiny", "photos", "-o", "out.jsonl").stderr
    )


def test_the_version_stays_pinned_when_the_alias_moves(registry, photos):
    aliases.move(registry, "tiny@prod", 1)
    interrupt(reference="tiny@prod")
    register_tiny(registry, seed=1)
    aliases.move(registry, "tiny@prod", 2)
    assert score(reference="tiny@prod").scored <= 40
    assert_same(rows(), undisturbed(reference="tiny:1"))


def test_the_aliases_protocol_stays_pinned_too(registry, photos):
    aliases.move(registry, "tiny@prod", 1, default_tta="ten-crop")
    interrupt(reference="tiny@prod")
    aliases.set_default_tta(registry, "tiny@prod", "")
    assert score(reference="tiny@prod").scored <= 40
    assert {row["tta"] for row in rows()} == {"ten-crop"}


def test_other_settings_are_refused_by_name(registry, photos, monkeypatch, tmp_path):
    interrupt()
    register_tiny(registry, seed=1)
    with pytest.raises(ConflictError, match="--tta center, not ten-crop; --features off, not on"):
        score(tta="ten-crop", features=True)
    with pytest.raises(ConflictError, match="model tiny:1, not tiny:2; source photos, not photos/000"):
        score("photos/000", reference="tiny:2")
    with monkeypatch.context() as patch:
        patch.setenv("CNNREG_REGISTRY", str(tmp_path / "elsewhere"))
        register_tiny(type(registry)(), seed=2)
        with pytest.raises(ConflictError, match="another registry's tiny:1"):
            score()
    assert score("./photos/", reference="tiny:1", tta="center").scored <= 40


def test_overwrite_restarts_another_job_but_resumes_its_own(photos):
    interrupt()
    assert score(overwrite=True).scored == 60
    interrupt(overwrite=True, top=1)
    assert len(rows()[0]["top"]) == 5
    assert score(overwrite=True, top=1).scored <= 40
    assert len(rows()[0]["top"]) == 1


def test_an_overwrite_that_could_not_start_changes_nothing(photos):
    score()
    with pytest.raises(UsageError, match="no features"):
        score(reference="tiny+tiny", features=True, overwrite=True)
    assert score(update=True).scored == 0


def test_a_source_that_changed_during_the_pause_is_scored_as_it_now_is():
    photos = fill("photos", 300)
    interrupt(after=250)
    Path(photos[10]).unlink()
    put(photos[100], image(200))
    put("photos/000/000200b.png", image(201))
    assert score().scored < 150
    assert_same(rows(), undisturbed())


def test_a_job_moves_to_another_machine_with_its_files(photos, monkeypatch, tmp_path):
    interrupt()
    shutil.copytree(".", tmp_path / "mounted elsewhere")
    monkeypatch.chdir(tmp_path / "mounted elsewhere")
    assert score().scored <= 40
    assert sources() == photos


def test_a_source_that_is_empty_for_a_while_costs_no_work(photos):
    interrupt()
    Path("photos/000").rename("away")
    with pytest.raises(InputError, match="no images"):
        score()
    Path("away").rename("photos/000")
    assert score().scored <= 40


def test_a_damaged_part_is_scored_again(photos):
    interrupt()
    parts()[0].write_bytes(b"damaged")
    with pytest.raises(IntegrityError, match="damaged"):
        score()
    score()
    assert_same(rows(), undisturbed())


@pytest.mark.parametrize("source", ["photos", "s.tar"])
def test_a_storage_fault_is_retried_and_then_stops_the_job_without_blaming_an_image(
    photos, monkeypatch, source
):
    put("s.tar", tar((name, Path(name).read_bytes()) for name in photos))
    faults, real = iter(()), os.fstat
    inodes = {Path(name).stat().st_ino for name in (photos[40], "s.tar")}

    def fstat(file):
        if real(file).st_ino in inodes and next(faults, False):
            raise OSError(errno.EIO, "Input/output error")
        return real(file)

    monkeypatch.setattr(os, "fstat", fstat)
    faults = itertools.repeat(True)
    with pytest.raises(UnavailableError, match="Input/output error"):
        score(source)
    faults = iter([True, True])
    summary = score(source)
    assert (summary.images, summary.errors, list(faults)) == (60, 0, [])


def test_a_folder_that_vanishes_after_it_was_listed_stops_the_job(photos, monkeypatch):
    cut = units.cut

    def unmount_after_listing(listing):
        listed = list(cut(listing))
        shutil.rmtree("photos")
        return listed

    monkeypatch.setattr(units, "cut", unmount_after_listing)
    with pytest.raises(UnavailableError, match="has gone since it was listed"):
        score()


def test_a_fault_of_the_device_stops_the_job(photos, monkeypatch):
    monkeypatch.setattr("onnxruntime.InferenceSession.run", lambda *_: 1 / 0)
    with pytest.raises(UnavailableError):
        score()
    assert not parts()


@pytest.mark.parametrize("count", [30, 200])
def test_too_many_errors_stop_the_job_and_are_tried_again_on_resuming(photos, count):
    Path("list.txt").write_text("\n".join(photos + ["late.png"] * count))
    with pytest.raises(InputError, match=r"of (90|1\d\d) images failed.* 0.2 \('late.png': .*carries it on"):
        score("list.txt", max_error_rate=0.2)
    assert not Path("out.parquet").exists()
    put("late.png", image(0))
    summary = score("list.txt", max_error_rate=0.2)
    assert summary.errors <= 6
    assert summary.scored < summary.images == 60 + count


def test_two_worker_processes_give_the_rows_of_one(photos, monkeypatch):
    put("photos/s.tar", tar((name, Path(name).read_bytes()) for name in photos))
    expected = undisturbed()
    monkeypatch.setattr(job, "choose_devices", lambda _: ["cpu", "cpu"])
    score()
    assert_same(rows(), expected)


@pytest.mark.slow
def test_a_worker_that_dies_is_replaced_and_no_row_is_lost_or_counted_twice(monkeypatch):
    put("a.png", image(0))
    Path("list.txt").write_text("".join(f"{'./' * (number % 999)}a.png\n" for number in range(5000)))
    monkeypatch.setattr(job, "choose_devices", lambda _: ["cpu", "cpu"])
    workers = []

    class Killer(job.Watcher):
        def advanced(self, progress):
            if not workers:
                workers.extend(sorted(multiprocessing.active_children(), key=lambda each: each.pid))
                workers[0].kill()

    assert score("list.txt", watcher=Killer()).scored == 5000
    assert [row["source"] for row in rows()] == Path("list.txt").read_text().split()
    assert [psutil.pid_exists(worker.pid) for worker in workers] == [False] * 4  # with their readers


def test_workers_end_when_their_parent_is_killed():
    put("a.png", image(0))
    Path("list.txt").write_text("a.png\n" * 200_000)
    with start("tiny", "list.txt", "-o", "out.csv", "--device", "cpu,cpu") as process:
        try:
            eventually(parts)
            assert len(psutil.Process(process.pid).children()) >= 2
        finally:
            process.kill()
        process.communicate(timeout=60)  # each worker holds the pipe open for as long as it lives


@given(st.lists(st.sets(st.integers(1, 19)), min_size=1, max_size=3), st.data())
def test_overlapping_attempts_at_a_unit_give_each_row_once(attempts, data):
    stored, furthest = [], 0
    for cuts in attempts:
        spans = list(itertools.pairwise([0, *sorted(cuts), 20]))
        for first, stop in spans[: data.draw(st.integers(0, len(spans)))]:
            stored.append(Part("unit", first, stop - first, 0, last=stop == 20))
            furthest = max(furthest, stop)
    chain = longest_chain(Part.parse(part.name) for part in stored)
    assert [row for part in chain for row in range(part.start, part.start + part.rows)] == list(
        range(furthest)
    )


def test_one_file_more_changes_few_units():
    files = [units.Wanted(File(f"{number}.png", "/a.png", None)) for number in range(2000)]
    before, after = ({unit.key for unit in units.cut(listed)} for listed in (files[1:], files))
    assert len(before) > 100
    assert len(after - before) <= 3
