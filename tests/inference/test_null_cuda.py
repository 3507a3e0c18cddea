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


@pytest.mark.null_cuda
@pytest.mark.skipif(
    not (find_spec("cupy") and shutil.which("cc")), reason="needs Linux x86-64 and a C compiler"
)
@pytest.mark.parametrize("scenarios", ["not vgg16", "vgg16"])
def test_placement_plans_and_memory(tmp_path, scenarios):
    """In a process of its own, as this one may have the real libraries. VGG-16 has another memory limit."""
    build(tmp_path)
    environment = fake_gpu.environment("null", NULL_CUDA=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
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
