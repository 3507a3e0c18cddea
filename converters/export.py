"""Registers a network of the catalogue. torch is imported only if there is something to convert."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from cnnreg.converters.catalogue import HIDDEN, Entry, lookup
from cnnreg.converters.labels import imagenet_labels, imagenet_synsets, usual_labels
from cnnreg.converters.preprocessing import PreprocessingOptions, as_options
from cnnreg.converters.published import LICENCE, PublishedFile
from cnnreg.converters.scratch import scratch_folder
from cnnreg.converters.weights_config import config_for, network_options
from cnnreg.errors import IntegrityError, NotFoundError, UnavailableError, UsageError
from cnnreg.registry import Registry, Version
from cnnreg.registry.blobs import measure_file
from cnnreg.registry.manifest import WEIGHTS, Activation, Manifest, Origin, Preprocessing
from cnnreg.service.inference.protocols import MAX_SCALE, PUBLISHED_THRESHOLDS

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
    preprocessing: PreprocessingOptions | None = None,
    activation: Activation | None = None,
    weights_key: str | None = None,
    mirror: str | None = None,
    cache: Path | None = None,
    remark: Callable[[str], None] = lambda _: None,
) -> Version:
    """Register `network` with its published weights, those in a file, or random ones.

    What is not given comes from a config.json beside the file, or else from the catalogue. If `name`
    already has a version made from the same, that one is returned.
    """
    entry, given = lookup(network), preprocessing or PreprocessingOptions()
    name = entry.name if name is None else name
    if weights_key and not weights:
        raise UsageError("--weights-key chooses within a file: give --weights too")
    if HIDDEN in (options or ()) and not weights:
        raise UsageError("--hidden describes a file's head: give --weights too")
    config = config_for(entry, weights, remark) if weights else None
    if config:
        options = network_options(config, entry) | dict(options or {})
        labels, activation = labels or config.labels(), activation or config.activation
    options = entry.options(options)
    origin = _origin(entry, options, weights, untrained)
    labels = tuple(labels or usual_labels(entry.data_set))
    if origin.kind == "published" and len(labels) != entry.classes:
        raise UsageError(
            f"the published weights have {entry.classes} classes, but --labels names {len(labels)}: "
            "give --weights too, or learn your classes with `cnnreg train --from`"
        )
    stated = config and config.preprocessing()
    pixels = given.over(stated or PreprocessingOptions.of(entry.preprocessing))
    normalisation_given = origin.kind == "file" and bool(given.preset or given.mean or given.std)
    reading = _Reading(weights_key, pixels.channels == "bgr", normalisation_given)
    manifest = _manifest(entry, options, labels, _resolve(pixels, entry), activation or "softmax", origin)
    manifest = replace(manifest, fingerprint=_fingerprint(manifest, origin, reading))

    version = registry.find(name, manifest.fingerprint)
    if version is None:
        registry.check_labels(name, manifest.labels)
        if weights is None and not untrained:
            weights, published = _download(entry, mirror, cache)
            manifest = replace(manifest, origin=published)
        version = _convert(registry, name, manifest, weights, reading, remark)
    used = as_options(version.manifest.preprocessing)
    if stated:
        remark(f"Read the preprocessing beside the weights: {used}")
    elif origin.kind == "file":
        remark(
            f"A weights file doesn't say how images were prepared. Assumed {used}; "
            "if its validation differed, export again with those options changed."
        )
    return version


class _Reading(NamedTuple):
    """How a file's tensors become the network's."""

    key: str | None
    bgr: bool
    normalisation_given: bool  # so that a wrapper's own mean and std are passed over


def _convert(
    registry: Registry,
    name: str,
    manifest: Manifest,
    weights: Path | None,
    reading: _Reading,
    remark: Callable[[str], None],
) -> Version:
    registry.check_writable()

    from cnnreg.converters.checkpoints import read_weights
    from cnnreg.converters.convert import register_network
    from cnnreg.converters.weights import (
        MEAN_AND_STD,
        adapt_to_input,
        network_from,
        untrained_network,
        with_own_normalisation,
    )

    if weights is None:
        network = untrained_network(manifest)
    else:
        tensors = read_weights(weights)
        if not reading.normalisation_given:
            tensors = with_own_normalisation(tensors, len(manifest.preprocessing.mean), reading.bgr, remark)
        elif MEAN_AND_STD in tensors:
            raise UsageError(f"{weights} carries its own normalisation: leave out --preset, --mean and --std")
        network = network_from(tensors, manifest, str(weights), reading.key, remark)
        del tensors
    adapt_to_input(network, manifest, reading.bgr)
    existing = _with_same_weights(registry, name, network, manifest, reading) if weights else None
    return existing or register_network(registry, name, network, manifest)


def _resolve(pixels: PreprocessingOptions, entry: Entry) -> Preprocessing:
    usual = entry.preprocessing
    resolved = pixels.resolve(pixels.crop or pixels.resize or usual.crop, grey=len(usual.mean) == 1)
    return usual if resolved == usual else resolved  # equal ones may be encoded, and so fingerprinted, apart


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


def _manifest(
    entry: Entry,
    options: dict[str, str],
    labels: tuple[str, ...],
    preprocessing: Preprocessing,
    activation: Activation,
    origin: Origin,
) -> Manifest:
    scales = {
        min(scale * preprocessing.crop // entry.preprocessing.crop, MAX_SCALE) for scale in entry.scales
    }
    unchanged = preprocessing == entry.preprocessing and activation == "softmax"
    as_published = origin.kind == "published" and unchanged
    return Manifest(
        network=entry.name,
        network_options=options,
        preprocessing=preprocessing,
        labels=labels,
        synsets=imagenet_synsets() if labels == imagenet_labels() else (),
        activation=activation,
        default_protocol="adaptive" if as_published else "center",
        thresholds=PUBLISHED_THRESHOLDS if as_published else {},
        scales=tuple(sorted(scales)),
        origin=origin,
    )


def _fingerprint(manifest: Manifest, origin: Origin, reading: _Reading) -> str:
    """Hash what a version is made from. Published weights count by that fact, so they need no download."""
    weights = origin.sha256 if origin.kind == "file" else origin.kind
    recipe: list[object] = [
        REVISION,
        weights,
        manifest.network,
        manifest.network_options,
        manifest.preprocessing,
        manifest.labels,
    ]
    if any(reading) or manifest.activation != "softmax":
        recipe += [reading, manifest.activation]
    return hashlib.sha256(msgspec.json.encode(recipe, order="sorted")).hexdigest()


def _with_same_weights(
    registry: Registry, name: str, network: Network, manifest: Manifest, reading: _Reading
) -> Version | None:
    """A version exported in the same way from another file that held these very weights."""
    from cnnreg.converters.weights import save_weights

    versions = [registry.resolve(f"{name}:{summary.number}") for summary in registry.versions(name)]
    alike = [
        version
        for version in versions
        if version.manifest.trained
        and version.manifest.fingerprint == _fingerprint(manifest, version.manifest.origin, reading)
    ]
    if not alike:
        return None
    with scratch_folder() as scratch:
        save_weights(network, manifest.network, scratch / WEIGHTS)
        blob = measure_file(scratch / WEIGHTS)
    return next((version for version in alike if version.manifest.files[WEIGHTS] == blob), None)
