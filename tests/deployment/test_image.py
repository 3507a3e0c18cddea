"""The Dockerfile's steps that need no engine."""

import shutil
import ssl
import subprocess
import sys
import zipfile

from packaging.requirements import Requirement

from tests.support import ROOT


def make_secrets(folder, **variables):
    folders = [folder / name for name in ("database", "s3", "service")]
    for each in folders:
        each.mkdir(parents=True, exist_ok=True)
    assignments = [f"{name}={value}" for name, value in variables.items()]
    subprocess.run(["env", *assignments, "sh", ROOT / "deploy/make-secrets.sh", *folders], check=True)
    return {str(path.relative_to(folder)): path.read_text() for path in folder.glob("*/*")}


def test_the_build_context_is_enough_for_a_wheel(tmp_path):
    context = tmp_path / "context"
    context.mkdir()
    for name in (line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] == "!"):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, context / name, True, shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, context)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=context, check=True)
    (wheel,) = context.glob("dist/*.whl")
    needed = [
        "service/rpc/frontend.py",
        "protos/classifier_pb2.py",
        "registry/s3.py",
        "converters/imagenet.txt",
    ]
    assert {f"cnnreg/{name}" for name in needed} <= set(zipfile.ZipFile(wheel).namelist())

    command = [sys.executable, "deploy/requirements.py", "postgres", "s3"]
    lines = subprocess.check_output(command, cwd=context, text=True).splitlines()
    names = {Requirement(line).name for line in lines}
    assert {"grpcio", "psycopg", "s3fs"} <= names
    assert not {"pytest", "ray"} & names


def test_secrets_are_private_and_differ_between_installations(tmp_path):
    ours, theirs = make_secrets(tmp_path / "ours"), make_secrets(tmp_path / "theirs")
    assert len({*ours.values(), *theirs.values()}) == 2 * len(ours)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*/*/*")} == {0o600}


def test_only_a_missing_secret_is_made_again(tmp_path):
    before = make_secrets(tmp_path)
    assert make_secrets(tmp_path) == before
    (tmp_path / "service/cert.pem").unlink()
    after = make_secrets(tmp_path, TLS_NAMES="DNS:vision.example")
    assert {name for name in before if after[name] != before[name]} == {"service/cert.pem", "service/key.pem"}
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(
        tmp_path / "service/cert.pem", tmp_path / "service/key.pem"
    )
    shown = subprocess.check_output(["openssl", "x509", "-text"], input=after["service/cert.pem"], text=True)
    assert "DNS:vision.example" in shown
