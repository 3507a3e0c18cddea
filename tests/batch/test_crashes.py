"""Images that kill their process, and devices that fail."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import fake_gpu
from tests.batch.support import assert_same, put, rows, start, undisturbed
from tests.images.hazards import CRASHING_PATH, killer
from tests.serving import eventually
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


@pytest.mark.slow
def test_a_job_outlasts_a_fault_of_its_gpu(photos):
    if not find_spec("nvidia") or not find_spec("nvidia.nvimgcodec"):
        pytest.skip("needs nvImageCodec")
    environment = fake_gpu.environment("emulated", FAULT=str(fault := Path("fault").absolute()))
    with start(*SCORE[1:], "--device", "cuda:0", env=environment) as process:
        eventually(lambda: list(Path().glob(".*/work/*/crashes/*.decoding")))  # the model is loaded
        fault.touch()
        said = next(line for line in process.stderr if "starting again" in line)
        fault.unlink()
        process.communicate(timeout=120)
    assert "illegal memory access" in said
    assert (process.returncode, [row["error"] for row in rows()]) == (0, [None] * 60)


@pytest.mark.slow
def test_a_job_gives_up_on_a_worker_that_dies_again_without_progress(photos):
    put(
        "site/sitecustomize.py",
        b"import os, onnxruntime as o; o.InferenceSession = lambda *_, **k: os._exit(7)",
    )
    environment = os.environ | {"PYTHONPATH": f"{Path('site').absolute()}:{CRASHING_PATH}"}
    said = cnnreg(*SCORE, "--device", "cpu,cpu", env=environment, expect=1).stderr
    assert said.count("starting again") == 1
    assert "died" in said.splitlines()[-1]
    assert "a restart scored nothing more" in said.splitlines()[-1]
