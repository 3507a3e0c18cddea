"""Registering an ONNX classifier made elsewhere."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import onnx

from cnnreg.converters.importing import wrapping
from cnnreg.converters.importing.conventions import Conventions, Feed, settle
from cnnreg.converters.importing.loading import load_graph, modernize
from cnnreg.converters.importing.signature import FREE, image_input, tensors
from cnnreg.converters.importing.trial import Trial, try_out
from cnnreg.converters.labels import imagenet_labels, imagenet_synsets
from cnnreg.converters.runtime import Graph, GraphError
from cnnreg.converters.scratch import scratch_folder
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
    outputs = tensors(original.graph.output)
    modern = modernize(original)
    original_bytes, graph = _loadable(original, modern)
    trial = try_out(graph, feed, conventions, len(labels) if labels else None)
    del original, graph
    labels = tuple(labels or map(str, range(trial.scores.shape[1])))
    registry.check_labels(name, labels)

    wrapped, batched = _rewrite(modern, feed, trial)
    details = {
        "inputs": [feed.tensor],
        "outputs": outputs,
        "layout": feed.layout,
        "channels": feed.channels,
        "output": trial.output,
        "scores": "probabilities" if trial.probabilities else "logits",
        "integer": _is_integer(modern),
        "batched": batched,
    }
    digest = hashlib.sha256(original_bytes).hexdigest()
    recipe = msgspec.json.encode([REVISION, digest, feed.preprocessing, labels, details, licence])
    manifest = Manifest(
        network="onnx",
        preprocessing=feed.preprocessing,
        labels=labels,
        synsets=imagenet_synsets() if labels == imagenet_labels() else (),
        origin=Origin(kind="imported", source=path.name, sha256=digest, licence=licence),
        fingerprint=hashlib.sha256(recipe).hexdigest(),
        details={"import": msgspec.json.decode(msgspec.json.encode(details))},
    )
    with scratch_folder() as scratch:
        files = {file: scratch / file for file in (CLASSIFIER, ORIGINAL)}
        files[CLASSIFIER].write_bytes(wrapped)
        files[ORIGINAL].write_bytes(original_bytes)
        return registry.register(name, manifest, files)


def _loadable(original: onnx.ModelProto, modern: onnx.ModelProto) -> tuple[bytes, Graph]:
    """The original, unless its operators are older than any that ONNX Runtime has."""
    with suppress(GraphError):
        return (encoded := original.SerializeToString()), Graph(encoded)
    return (encoded := modern.SerializeToString()), Graph(encoded)


def _rewrite(model: onnx.ModelProto, feed: Feed, trial: Trial) -> tuple[bytes, bool]:
    """The least change that passes the trial, and whether it runs a batch at once."""
    halves = any(weights.data_type == onnx.TensorProto.FLOAT16 for weights in model.graph.initializer)
    tolerance = 2e-2 if halves or _is_integer(model) else 1e-3
    ways: list[wrapping.Batching] = [wrapping.with_free_reshapes, wrapping.one_by_one]
    if feed.tensor.shape[0] == FREE:  # which may be only what it claims
        ways.insert(0, wrapping.as_it_is)
    for batching in ways:
        wrapped = wrapping.wrap(
            model, feed, trial.output, trial.scores.shape[1], trial.probabilities, batching
        )
        with suppress(GraphError):
            if trial.is_reproduced_by(Graph(wrapped), tolerance):
                return wrapped, batching is not wrapping.one_by_one
    raise InputError(
        "the model's answers change from run to run, or with its batch: "
        "export it in evaluation mode, with a dynamic batch axis or a batch of one"
    )


def _is_integer(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _INTEGER_OPERATORS for node in model.graph.node)
