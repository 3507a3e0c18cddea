"""Versions with arbitrary bytes for a file, and ways to reach behind a registry's back."""

import os
import tempfile
from pathlib import Path

import fsspec
from click.testing import CliRunner
from msgspec.structs import replace

from cnnreg.cli.main import cli
from cnnreg.registry.manifest import CLASSIFIER, Manifest, Origin, Preprocessing

MANIFEST = Manifest(
    network="onnx",
    preprocessing=Preprocessing(resize=8, crop=8, mean=(0.5,), std=(0.5,)),
    labels=("no", "yes"),
    origin=Origin(kind="file"),
)


def run(*arguments, raises=None, match=""):
    """A command, in this process."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=raises is not None)
    if raises:
        assert isinstance(result.exception, raises), result.output
        assert match in str(result.exception)
    else:
        assert result.exit_code == 0, result.output
    return result


def add(registry, name="model", content=None, **fields):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content or os.urandom(16))
        return registry.register(name, replace(MANIFEST, **fields), {CLASSIFIER: Path(file.name)})


def filesystem(registry):
    return fsspec.url_to_fs(str(registry.store()), use_listings_cache=False)[0]


def stored(registry):
    return {path.rpartition("/")[2] for path in filesystem(registry).find(str(registry.store()))}


def plant(registry, name, content=b"planted"):
    filesystem(registry).pipe_file(f"{registry.store()}/{name}", content)


def damage(registry, version, content):
    """Replace a version's stored file, or with None remove it; a cached copy goes too."""
    name = version.manifest.files[CLASSIFIER].sha256
    cached = registry.file(version, CLASSIFIER)
    filesystem(registry).rm_file(f"{registry.store()}/{name}")
    cached.unlink(missing_ok=True)
    if content is not None:
        plant(registry, name, content)
