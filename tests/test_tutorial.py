"""Runs docs/tutorial.md's commands, as they are written."""

import json
import re
import shlex
from contextlib import ExitStack
from pathlib import Path

from click.testing import CliRunner

from cnnreg import Client, Registry
from cnnreg.cli.main import cli
from tests.serving import Server, eventually
from tests.support import ROOT, register_tiny
from tests.training.support import write_shades

ADDRESS = "127.0.0.1:50051"
SHADES = {"cat": 60, "dog": 190}


def test_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"REGISTRY": tmp_path / "registry", "CHECKPOINTS": "runs", "DEVICE": "cpu"}.items():
        monkeypatch.setenv(f"CNNREG_{name}", str(value))
    register_tiny(Registry(), "resnet18")  # in place of the download
    write_shades(Path("pets"), SHADES, [15, 15], seed=0)
    write_shades(Path("holdout"), SHADES, [10, 10], seed=1)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    printed, served, address = {}, [], ADDRESS

    def served_as_registered():
        (record,) = client.classify("pets@prod", ["holdout/dog/1.jpg"])
        return record.model == str(Registry().resolve("pets@prod")) and record.model

    def shadow_has_run():
        served_as_registered()
        return any(each.role == "shadow" and each.images for each in client.status().traffic)

    with ExitStack() as stack:
        for line in "".join(blocks).splitlines():
            _, command, *arguments = shlex.split(line.replace(ADDRESS, address))
            if command == "serve":
                address = stack.enter_context(Server(tmp_path / "registry", *arguments)).address
                client = stack.enter_context(Client(address))
                continue
            if command == "train" and command in printed:
                write_shades(Path("pets"), SHADES, [5, 5], seed=2, first=100)
            if command == "status":
                eventually(shadow_has_run)
            done = CliRunner().invoke(cli, [command, *arguments], catch_exceptions=False)
            assert done.exit_code == 0, f"{line}: {done.output}"
            printed.setdefault(command, []).append(done.stdout)
            if command in ("alias", "rollback") and address != ADDRESS:
                served.append(eventually(served_as_registered))

    assert printed["train"] == ["pets:1\n", "pets:2\n"]
    assert json.loads(printed["classify"][0])["top"][0]["label"] == "cat"
    assert "would let pets:2 replace pets:1" in printed["compare"][0]
    assert "shadow" in printed["status"][0]
    assert served == ["pets:1", "pets:2", "pets:1"]
    assert all(note in printed["history"][0] for note in ("first try", "passed its shadow", "dogs in snow"))
    assert {path.name for path in Path().glob("*.html")} == {"audit.html", "pets.html", "differences.html"}
