import subprocess
import tempfile

import pytest

from cnnreg.converters.scratch import scratch_folder
from tests.serving import eventually
from tests.support import CNNREG, cnnreg


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


@pytest.mark.slow
def test_the_next_export_removes_what_a_killed_one_left(temporary, tmp_path):
    options = ["--untrained", "--registry", tmp_path / "registry"]
    with subprocess.Popen([*CNNREG, "export", "resnet18", *options]) as process:
        try:
            eventually(lambda: list(temporary.glob("cnnreg-*/*.onnx")), 120)
        finally:
            process.kill()
    assert list(temporary.glob("cnnreg-*"))
    cnnreg("export", "lenet5", *options)
    assert not list(temporary.glob("cnnreg-*"))


def test_a_folder_in_use_and_the_target_of_a_link_are_left_alone(temporary, tmp_path):
    (tmp_path / "mine").touch()
    (temporary / "cnnreg-scratch-link").symlink_to(tmp_path)
    with scratch_folder() as first:
        (first / "graph").touch()
        with scratch_folder() as second:
            assert (first / "graph").exists()
    assert (first.exists(), second.exists(), (tmp_path / "mine").exists()) == (False, False, True)
