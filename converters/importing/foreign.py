"""Registering an ONNX classifier made elsewhere."""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import onnx

from cnnreg.converters.importing import trial, wrapping
from cnnreg.converters.importing.conventions import Conventions, Feed, settle
from cnnreg.converters.importing.loading import load_graph, modernize
from cnnreg.converters.importing.signature import FREE, image_input, tensors
from cnnreg.converters.labels import imagenet_labels, imagenet_synsets
from cnnreg.converters.runtime import Graph, GraphError
from cnnreg.errors import InputError
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import CLASSIFIER, ORIGINAL, Manifest, Origin
from cnnreg.registry.references import check_name

# Raise it when the same file and options would give another graph.
REVISION = 1
_INTEGER_OPERATORS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}


def import_graph(
    registry: Registry,
    path: Path,
    name: str,
    labels: Sequence[str] | None,
    conventions: Conventions,
    licence: str | None = None,
) -> Version:
    """Empty `labels` number the classes. Importing the same model in the same way returns its version."""
    check_name(name)
    original = load_graph(path)
    feed = settle(image_input(original.graph), conventions, labelled=labels is not None)
    modern = modernize(original)
    original_bytes, graph = _loadable(original, modern)
    pictures = trial.trial_pictures(feed.preprocessing.crop)
    outputs = trial.run_original(graph, feed, pictures)
    del graph
    output = trial.choose_output(outputs, conventions.output, len(labels) if labels else None)
    scores = outputs[output]
    probabilities = trial.are_probabilities(scores, conventions.scores)
    labels = tuple(labels or map(str, range(scores.shape[1])))

    integer = any(node.op_type in _INTEGER_OPERATORS for node in modern.graph.node)
    halves = any(weights.data_type == onnx.TensorProto.FLOAT16 for weights in modern.graph.initializer)
    details = {
        "inputs": [feed.tensor],
        "outputs": tensors(original.graph.output),
        "layout": feed.layout,
        "channels": feed.channels,
        "output": output,
        "scores": "probabilities" if probabilities else "logits",
        "integer": integer,
    }
    digest = hashlib.sha256(original_bytes).hexdigest()
    recipe = msgspec.json.encode([REVISION, digest, feed.preprocessing, labels, details, licence])
    fingerprint = hashlib.sha256(recipe).hexdigest()
    if existing := registry.find(name, fingerprint):
        return existing
    registry.check_labels(name, labels)

    def rewrite(batching: wrapping.Batching) -> bytes | None:
        model = wrapping.wrap(modern, feed, output, len(labels), probabilities, batching)
        wrapped: bytes = model.SerializeToString()
        tolerance = 2e-2 if integer or halves else 1e-3
        return (
            wrapped if trial.reproduces(Graph(wrapped), pictures, scores, probabilities, tolerance) else None
        )

    wrapped, details["batched"] = _for_any_batch(rewrite, feed)
    manifest = Manifest(
        network="onnx",
        preprocessing=feed.preprocessing,
        labels=labels,
        synsets=imagenet_synsets() if labels == imagenet_labels() else (),
        origin=Origin(kind="imported", source=path.name, sha256=digest, licence=licence),
        fingerprint=fingerprint,
        details={"import": msgspec.json.decode(msgspec.json.encode(details))},
    )
    with tempfile.TemporaryDirectory() as scratch:
        files = {file: Path(scratch, file) for file in (CLASSIFIER, ORIGINAL)}
        files[CLASSIFIER].write_bytes(wrapped)
        files[ORIGINAL].write_bytes(original_bytes)
        return registry.register(name, manifest, files)


def _loadable(original: onnx.ModelProto, modern: onnx.ModelProto) -> tuple[bytes, Graph]:
    """The original, unless its operators are older than any that ONNX Runtime has."""
    with suppress(GraphError):
        return (encoded := original.SerializeToString()), Graph(encoded)
    return (encoded := modern.SerializeToString()), Graph(encoded)


def _for_any_batch(rewrite: Callable[[wrapping.Batching], bytes | None], feed: Feed) -> tuple[bytes, bool]:
    """The least change that works, and whether it runs a batch at once. A declared batch axis may lie."""
    ways: list[wrapping.Batching] = [wrapping.as_it_is] if feed.tensor.shape[0] == FREE else []
    for batching in [*ways, wrapping.with_free_reshapes, wrapping.one_by_one]:
        with suppress(GraphError):
            if wrapped := rewrite(batching):
                return wrapped, batching is not wrapping.one_by_one
    raise InputError(
        "the model's answers change from run to run, or with its batch: "
        "export it in evaluation mode, with a dynamic batch axis or a batch of one"
    )
