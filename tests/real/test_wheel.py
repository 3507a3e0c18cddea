"""The product as users install it, away from the checkout."""

import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
import torch
from torchvision.models import AlexNet_Weights

from tests.converters.stand_in import published_alexnet
from tests.serving import Server
from tests.support import ROOT, json_lines, picture


@pytest.fixture
def program(tmp_path, monkeypatch):
    """`cnnreg` from a wheel, in a new environment that borrows only our dependencies."""
    monkeypatch.delenv("PYTHONPATH", raising=False)  # it may lead to the checkout
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"cnnreg"}
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    install = ["--python", python, "install", "--quiet", "--no-deps", "--no-index", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    found = subprocess.check_output(
        [python, "-c", "import cnnreg; print(cnnreg.__file__)"], cwd=tmp_path, text=True
    )
    assert found.startswith(str(site))
    return tmp_path / "env/bin/cnnreg"


def test_alexnet_from_download_to_grpc_matches_torchvision(program, tmp_path):
    photo = picture(400, 300)
    photo.save(tmp_path / "photo.png")
    with published_alexnet(tmp_path / "web") as web:
        away = {"cwd": tmp_path, "env": web.environment | {"CNNREG_REGISTRY": str(tmp_path / "registry")}}
        assert subprocess.check_output([program, "export", "alexnet"], **away) == b"alexnet:1\n"
        assert len(web.requests) == 1
    with Server(tmp_path / "registry", "alexnet", program=[program], **away) as server:
        command = [program, "classify", "alexnet", "photo.png", "--tta", "center", "--json"]
        (record,) = json_lines(subprocess.check_output([*command, "--server", server.address], **away))
    with torch.no_grad():
        expected = web.model(AlexNet_Weights.IMAGENET1K_V1.transforms()(photo)[None])[0].softmax(0).topk(5)
    assert [each["index"] for each in record["top"]] == expected.indices.tolist()
    assert [each["probability"] for each in record["top"]] == pytest.approx(
        expected.values.tolist(), abs=1e-4
    )
