"""Registering a folder that `cnnreg pull` wrote."""

import hashlib
from pathlib import Path

import msgspec
import numpy as np

from cnnreg.converters.importing.loading import load_graph
from cnnreg.converters.preprocessing import LARGEST_SIDE
from cnnreg.converters.runtime import CpuSession
from cnnreg.errors import InputError, IntegrityError
from cnnreg.registry import Registry, Version
from cnnreg.registry.blobs import measure_file
from cnnreg.registry.manifest import CLASSIFIER, FORMAT, MANIFEST_FILE, Manifest
from cnnreg.registry.pull import PulledManifest
from cnnreg.registry.references import check_name


class _Format(msgspec.Struct):
    format: int


def import_folder(registry: Registry, folder: Path, name: str | None = None) -> Version:
    """Register a pulled folder with its files, manifest and, by default, its name, under the next number."""
    pulled = _read_manifest(folder / MANIFEST_FILE)
    name = name or pulled.name
    registry.check_labels(name, pulled.labels)
    files = {}
    for filename, blob in pulled.files.items():
        check_name(filename, of="file")
        files[filename] = path = folder / filename
        if not path.is_file() or measure_file(path) != blob:
            raise IntegrityError(f"{path} is missing or altered: pull the version again")
        if path.suffix == ".onnx":
            load_graph(path, external_data=False)
    _check_classifier(folder, pulled)

    manifest = Manifest(**{field: getattr(pulled, field) for field in Manifest.__struct_fields__})
    namesake = registry.find(name, manifest.fingerprint)
    if manifest.fingerprint is None or (namesake and namesake.manifest != manifest):
        content = hashlib.sha256(msgspec.json.encode(manifest, order="sorted")).hexdigest()
        manifest = msgspec.structs.replace(manifest, fingerprint=content)
    return registry.register(name, manifest, files)


def _read_manifest(path: Path) -> PulledManifest:
    if not path.is_file():
        raise InputError(
            f"{path.parent} has no {path.name}, as `pull` writes, and no config.json from timm or "
            "Transformers: give such a folder, an .onnx file or hf://OWNER/MODEL"
        )
    try:
        text = path.read_text("utf-8-sig")
        if msgspec.json.decode(text, type=_Format).format > FORMAT:
            raise InputError(f"{path} comes from a newer release: upgrade cnnreg")
        return msgspec.json.decode(text, type=PulledManifest)
    except (ValueError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is not a manifest that `pull` wrote: {error}") from None


def _check_classifier(folder: Path, manifest: Manifest) -> None:
    """No hash covers the manifest itself, which people edit."""
    crop, resize = manifest.preprocessing.crop_size, manifest.preprocessing.resize_size
    in_range = all(1 <= inner <= outer <= LARGEST_SIDE for inner, outer in zip(crop, resize, strict=True))
    if CLASSIFIER in manifest.files and in_range:
        outputs = CpuSession(folder / CLASSIFIER).run({"pixels": np.zeros((1, *crop, 3), np.uint8)})
        classes = outputs["logits"].shape[1:] if "logits" in outputs else (0,)
        if classes == (len(manifest.labels),):
            return
    raise InputError(f"{folder / MANIFEST_FILE} doesn't fit {CLASSIFIER}: check its labels, crop and resize")
