"""Our CUDA back end on ONNX Runtime's real CUDA provider, over a CUDA that computes nothing."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests import fake_gpu
from tests.fake_gpu.null_build import build
from tests.support import ROOT


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    build(folder := tmp_path_factory.mktemp("null-cuda"))
    return fake_gpu.environment("null", NULL_CUDA=str(folder), XDG_CACHE_HOME=str(folder))


@pytest.mark.null_cuda
@pytest.mark.skipif(
    not (find_spec("cupy") and shutil.which("cc")), reason="needs Linux x86-64 and a C compiler"
)
@pytest.mark.parametrize("scenarios", ["not vgg16", "vgg16"])
def test_placement_plans_and_memory(environment, scenarios):
    """In a process of its own, as this one may have the real libraries. VGG-16 has another memory limit."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        f"-k={scenarios}",
        Path(__file__).with_name("null_cuda_scenarios.py"),
    ]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
