"""The wheels and the CPU image's packages, as users build and install them."""

import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

from cnnreg import Registry
from tests.serving import Server
from tests.support import ROOT, cnnreg, json_lines, picture, register_tiny

CLIENT_PROGRAM = """
import asyncio, sys
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))  # Windows has none of them
import msgspec, numpy
from PIL import Image
from cnnreg import AsyncClient, Client

async def through_asyncio():
    async with AsyncClient(sys.argv[1]) as client:
        return await client.classify("tiny", numpy.asarray(Image.open("photo.png")))

with Client(sys.argv[1]) as client:
    records = client.classify("tiny", ["photo.png", Image.open("photo.png")])
print(msgspec.json.encode([each.top for each in records + asyncio.run(through_asyncio())]).decode())
"""


def build_wheel(project, folder):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=project, check=True
    )
    (wheel,) = folder.glob("*.whl")
    return wheel


def install(environment, *arguments):
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "-c", ROOT / "constraints.txt", *arguments], check=True)


def megabytes(folder):
    return sum(path.lstat().st_size for path in folder.rglob("*")) / 1e6


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """An empty one, beside a registry with a model and a photo."""
    monkeypatch.delenv("PYTHONPATH", raising=False)  # it may lead to the checkout
    monkeypatch.chdir(tmp_path)
    register_tiny(Registry(tmp_path / "models"))
    picture().save("photo.png")
    venv.create(tmp_path / "env", symlinks=True)
    return tmp_path / "env"


def test_a_clone_with_windows_defaults_builds_the_same_wheel(tmp_path):
    def git(*words):
        subprocess.run(["git", "-C", tmp_path / "ours", *words], check=True, capture_output=True)

    for name in ("cnnreg", "converters", "deploy", "protos", "registry", "service"):
        shutil.copytree(ROOT / name, tmp_path / "ours" / name, True, shutil.ignore_patterns("__pycache__"))
    for name in (".gitattributes", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "ours")
    git("init")
    git("add", ".")
    git(
        "-c", "core.symlinks=false", "-c", "core.autocrlf=true", "checkout-index", "-a", "--prefix=../theirs/"
    )
    assert (tmp_path / "theirs/cnnreg/service").is_file()
    assert b"\r" not in (tmp_path / "theirs/deploy/make-secrets.sh").read_bytes()
    ours, theirs = (build_wheel(tmp_path / name, tmp_path / f"{name}-dist") for name in ("ours", "theirs"))
    assert "cnnreg/service/classifier.py" in zipfile.ZipFile(theirs).namelist()
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.integration
def test_the_client_wheel_is_small_and_classifies(environment, tmp_path):
    install(environment, build_wheel(ROOT / "deploy/client", tmp_path / "dist"))
    assert megabytes(environment) < 200
    with Server(tmp_path / "models") as server:
        (found,) = json_lines(
            subprocess.check_output([environment / "bin/python", "-c", CLIENT_PROGRAM, server.address])
        )
    (expected,) = json_lines(cnnreg("classify", "tiny", "photo.png", "--registry", "models", "--json").stdout)
    assert found == [[pytest.approx(each, abs=1e-5) for each in expected["top"]]] * 3


@pytest.mark.slow
def test_the_cpu_images_packages_serve(environment, tmp_path):
    command = [sys.executable, "deploy/requirements.py", "--cpu", "postgres", "s3"]
    install(environment, *subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    install(environment, "--no-deps", build_wheel(ROOT, tmp_path / "dist"))
    (site,) = environment.glob("lib/*/site-packages")
    assert not {"torch", "nvidia", "cupy"} & {path.name for path in site.iterdir()}
    assert megabytes(environment) < 670  # which leaves 130 of 800 for python:slim

    def run(*words):
        return subprocess.run([program, *words], capture_output=True, text=True)

    program, here = environment / "bin/cnnreg", ["--registry", "models"]
    with Server(tmp_path / "models", "tiny", program=[program]) as server:
        (served,) = json_lines(
            run("classify", "tiny", "photo.png", "--json", "--server", server.address).stdout
        )
    (local,) = json_lines(cnnreg("classify", "tiny", "photo.png", "--json", *here).stdout)
    assert served["top"][0] == pytest.approx(local["top"][0], abs=1e-5)
    assert run("export", "lenet5", "--untrained", *here).stderr.startswith("Error: this needs torch")
