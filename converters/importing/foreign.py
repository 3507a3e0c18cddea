"""Registering an ONNX classifier made elsewhere."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import onnx

from cnnreg.converters.importing.conventions import Conventions, settle
from cnnreg.converters.importing.loading import load_graph, modernize
from cnnreg.converters.importing.registering import REVISION, convert, register
from cnnreg.converters.importing.signature import image_input, tensors
from cnnreg.converters.importing.trial import try_out
from cnnreg.converters.runtime import CpuSession, GraphError
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import ORIGINAL, Origin
from cnnreg.registry.references import check_name


def import_graph(
    registry: Registry,
    path: Path,
    name: str,
    labels: Sequence[str] | None,
    conventions: Conventions,
    licence: str | None = None,
) -> Version:
    """Register an ONNX file, or return the version made from it in this way. Empty `labels` are numbers."""
    check_name(name)
    original = load_graph(path)
    feed = settle(image_input(original.graph), conventions, labelled=labels is not None)
    outputs = tensors(original.graph.output)
    modern = modernize(original)
    original_bytes, graph = _loadable(original, modern)
    trial = try_out(graph, modern, feed, conventions, len(labels) if labels else None)
    del original, graph
    labels = tuple(labels or map(str, range(trial.classes)))
    registry.check_labels(name, labels)

    digest = hashlib.sha256(original_bytes).hexdigest()
    origin = Origin(kind="imported", source=path.name, sha256=digest, licence=licence)
    details = {
        "inputs": [feed.tensor],
        "outputs": outputs,
        "layout": feed.layout,
        "channels": feed.channels,
        "output": trial.output,
        "scores": trial.kind,
    }
    recipe = msgspec.json.encode(
        [REVISION, digest, feed.preprocessing, labels, trial.sigmoid, details, licence]
    )
    fingerprint = hashlib.sha256(recipe).hexdigest()
    if existing := registry.find(name, fingerprint):
        return existing
    manifest, graphs = convert(modern, feed, trial, labels, details)
    manifest = msgspec.structs.replace(manifest, origin=origin, fingerprint=fingerprint)
    return register(registry, name, manifest, graphs | {ORIGINAL: original_bytes})


def _loadable(original: onnx.ModelProto, modern: onnx.ModelProto) -> tuple[bytes, CpuSession]:
    """The original, unless its operators are older than any that ONNX Runtime has."""
    with suppress(GraphError):
        return (encoded := original.SerializeToString()), CpuSession(encoded)
    return (encoded := modern.SerializeToString()), CpuSession(encoded)
