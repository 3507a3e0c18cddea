"""A version as a plain folder, which `cnnreg import` reads back."""

import shutil
from pathlib import Path

import msgspec

from cnnreg.errors import ConflictError, UsageError, listing
from cnnreg.registry.blobs import measure_file
from cnnreg.registry.core import Registry
from cnnreg.registry.manifest import MANIFEST_FILE, MODEL_FILES, Manifest
from cnnreg.registry.records import Version
from cnnreg.storage.atomic import replacing


class PulledManifest(Manifest, frozen=True, kw_only=True):
    """A manifest, and which version it was."""

    name: str
    number: int


def pull(registry: Registry, version: Version, folder: Path, *, force: bool = False) -> list[Path]:
    """Write a version's files and manifest. Other files of the same names are replaced only by `force`."""
    if folder.is_file():
        raise UsageError(f"{folder} is a file: give a folder to pull into")
    files = version.manifest.files
    pulled = PulledManifest(
        **msgspec.structs.asdict(version.manifest), name=version.name, number=version.number
    )
    manifest = msgspec.json.format(msgspec.json.encode(pulled)) + b"\n"

    def differs(path: Path) -> bool:
        if path.name == MANIFEST_FILE:
            return path.read_bytes() != manifest
        return measure_file(path) != files.get(path.name)

    # Another version's graph must not be left to pass for this one's.
    names = sorted({*files, *MODEL_FILES, MANIFEST_FILE})
    in_the_way = [path for name in names if (path := folder / name).exists() and differs(path)]
    if in_the_way and not force:
        raise ConflictError(
            f"{folder} holds files that are not {version}'s ({listing(path.name for path in in_the_way)}): "
            "pull into another folder, or replace them with --force"
        )

    sources = {filename: registry.file(version, filename) for filename in files}
    # The manifest goes first and comes last, so a folder that has one is whole.
    (folder / MANIFEST_FILE).unlink(missing_ok=True)
    for filename, source in sources.items():
        with replacing(folder / filename) as partial:
            shutil.copyfile(source, partial)
    for path in in_the_way:
        if path.name not in files:
            path.unlink(missing_ok=True)
    with replacing(folder / MANIFEST_FILE) as partial:
        partial.write_bytes(manifest)
    return [folder / filename for filename in (*files, MANIFEST_FILE)]
