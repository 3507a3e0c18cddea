"""Registers a network of the catalogue. torch is imported only if there is something to convert."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from cnnreg.converters.catalogue import Entry, lookup
from cnnreg.converters.labels import imagenet_labels, imagenet_synsets, usual_labels
from cnnreg.converters.published import LICENCE, PublishedFile
from cnnreg.converters.scratch import scratch_folder
from cnnreg.errors import IntegrityError, NotFoundError, UnavailableError, UsageError
from cnnreg.registry import Registry, Version
from cnnreg.registry.blobs import measure_file
from cnnreg.registry.manifest import WEIGHTS, Manifest, Origin

if TYPE_CHECKING:
    from cnnreg.converters.networks import Network

REVISION = 1  # raise it when the same weights would give other graphs


def export_network(
    registry: Registry,
    network: str,
    *,
    name: str | None = None,
    weights: Path | None = None,
    untrained: bool = False,
    options: Mapping[str, str] | None = None,
    labels: Sequence[str] | None = None,
    mirror: str | None = None,
    cache: Path | None = None,
) -> Version:
    """Register `network` with its published weights, those in a file, or random ones.

    If `name` already has a version made from the same, that one is returned.
    """
    entry = lookup(network)
    name = entry.name if name is None else name
    options = entry.options(options)
    origin = _origin(entry, options, weights, untrained)
    labels = tuple(labels or usual_labels(entry.data_set))
    if origin.kind == "published" and len(labels) != entry.classes:
        raise UsageError(
            f"the published weights have {entry.classes} classes, but --labels names {len(labels)}: "
            "give --weights too, or learn your classes with `cnnreg train --from`"
        )
    manifest = _manifest(entry, options, labels, origin)
    if existing := registry.find(name, manifest.fingerprint):
        return existing
    registry.check_labels(name, manifest.labels)
    if weights is None and not untrained:
        weights, origin = _download(entry, mirror, cache)
        manifest = replace(manifest, origin=origin)
    registry.check_writable()

    from cnnreg.converters.convert import register_network
    from cnnreg.converters.weights import network_from, read_weights, untrained_network

    if weights is None:
        loaded = untrained_network(manifest)
    else:
        loaded = network_from(read_weights(weights), manifest, str(weights))
        if existing := _with_same_weights(registry, name, loaded, manifest):
            return existing
    return register_network(registry, name, loaded, manifest)


def _origin(entry: Entry, options: Mapping[str, str], weights: Path | None, untrained: bool) -> Origin:
    if weights and untrained:
        raise UsageError("give either --weights or --untrained, not both")
    if untrained:
        return Origin(kind="untrained")
    if weights is None:
        if not entry.published:
            raise NotFoundError(f"{entry.name} has no published weights. {_ways_on(entry)}")
        published, sha256 = entry.published[0], None
    else:
        if not weights.is_file():
            raise NotFoundError(f"there is no weights file {weights}")
        sha256 = measure_file(weights).sha256
        if not (matching := [file for file in entry.published if file.matches(sha256)]):
            return Origin(kind="file", source=weights.name, sha256=sha256)
        published = matching[0]
    # The other stride placement has the same shapes, so it would load and then answer wrongly.
    if options != entry.defaults:
        needed = " ".join(f"--{option} {value}" for option, value in entry.defaults.items())
        raise UsageError(f"the published weights of {entry.name} need {needed}. {_ways_on(entry)}")
    return _published(published, sha256)


def _download(entry: Entry, mirror: str | None, cache: Path | None) -> tuple[Path, Origin]:
    from cnnreg.converters.download import fetch

    try:
        file, path, sha256 = fetch(entry.published, mirror, cache)
    except (UnavailableError, IntegrityError) as error:
        raise type(error)(
            f"{error}. Name a server that has the file with --mirror URL. {_ways_on(entry)}"
        ) from error
    return path, _published(file, sha256)


def _published(file: PublishedFile, sha256: str | None) -> Origin:
    return Origin(kind="published", source=file.url, sha256=sha256, licence=LICENCE)


def _ways_on(entry: Entry) -> str:
    return (
        f"Load your own with `cnnreg export {entry.name} --weights FILE`, make some with "
        f"`cnnreg train {entry.name} DATA`, or take random ones with --untrained"
    )


def _manifest(entry: Entry, options: dict[str, str], labels: tuple[str, ...], origin: Origin) -> Manifest:
    manifest = Manifest(
        network=entry.name,
        network_options=options,
        preprocessing=entry.preprocessing,
        labels=labels,
        synsets=imagenet_synsets() if labels == imagenet_labels() else (),
        default_protocol="adaptive" if origin.kind == "published" else "center",
        scales=entry.scales,
        origin=origin,
    )
    return replace(manifest, fingerprint=_fingerprint(manifest, origin))


def _fingerprint(manifest: Manifest, origin: Origin) -> str:
    """Published weights are known by that fact, so their version is found without fetching them."""
    weights = origin.sha256 if origin.kind == "file" else origin.kind
    network = manifest.network, manifest.network_options, manifest.preprocessing, manifest.labels
    return hashlib.sha256(msgspec.json.encode([REVISION, weights, *network], order="sorted")).hexdigest()


def _with_same_weights(registry: Registry, name: str, network: Network, manifest: Manifest) -> Version | None:
    """A version exported in the same way from another file that held these very weights."""
    from cnnreg.converters.weights import save_weights

    versions = [registry.resolve(f"{name}:{summary.number}") for summary in registry.versions(name)]
    alike = [
        version
        for version in versions
        if version.manifest.trained
        and version.manifest.fingerprint == _fingerprint(manifest, version.manifest.origin)
    ]
    if not alike:
        return None
    with scratch_folder() as scratch:
        save_weights(network, manifest.network, scratch / WEIGHTS)
        blob = measure_file(scratch / WEIGHTS)
    return next((version for version in alike if version.manifest.files[WEIGHTS] == blob), None)
