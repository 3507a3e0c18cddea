"""Images that kill their process, and devices that fail."""

import os
import subprocess
from pathlib import Path

import pytest

from tests import fake_gpu
from tests.batch.support import assert_same, fill, put, rows, start, undisturbed
from tests.images.hazards import CRASHING_PATH, killer
from tests.support import CNNREG, cnnreg

pytestmark = pytest.mark.usefixtures("registry")

SCORE = ["score", "tiny", "photos", "-o", "out.parquet"]


def crashing():
    return os.environ | {"PYTHONPATH": CRASHING_PATH}


def failed():
    return [row["source"] for row in rows() if "killed the process" in (row["error"] or "")]


def test_resuming_gets_past_an_image_that_kills_the_job(photos):
    put(photos[30], killer())
    codes = [subprocess.run([*CNNREG, *SCORE], env=crashing()).returncode for _ in range(3)]
    assert (codes, failed(), len(rows())) == ([-9, -9, 3], [photos[30]], 60)
    cnnreg(*SCORE, "--retry-errors")
    assert_same(rows(), undisturbed())


def test_images_that_kill_a_worker_get_error_rows_in_one_run(photos):
    put(photos[10], killer(1))
    put(photos[50], killer(2))
    cnnreg(*SCORE, "--device", "cpu,cpu", env=crashing(), expect=3)
    assert (failed(), len(rows())) == ([photos[10], photos[50]], 60)


@pytest.fixture
def faulty_gpu(tmp_path):
    """The environment of a GPU that has a fault while the file `fault` exists."""
    pytest.importorskip("nvidia.nvimgcodec")
    fill("photos", 4)
    Path("fault").touch()
    return fake_gpu.environment("emulated", FAULT=str(Path("fault").absolute()))


def test_a_job_outlasts_a_fault_of_its_gpu(faulty_gpu):
    with start(*SCORE[1:], "--device", "cuda:0", env=faulty_gpu) as process:
        assert any("starting again" in line for line in process.stderr)
        Path("fault").unlink()
        process.communicate(timeout=120)
    assert (process.returncode, [row["error"] for row in rows()]) == (0, [None] * 4)


def test_a_job_gives_up_on_a_gpu_that_fails_again_without_progress(faulty_gpu):
    said = cnnreg(*SCORE, "--device", "cuda:0", env=faulty_gpu, expect=1).stderr.splitlines()[-1]
    assert "illegal memory access" in said
    assert "a restart scored nothing more" in said
