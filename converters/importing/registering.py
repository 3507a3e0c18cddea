"""From a foreign graph that has been tried out to a version's graphs and manifest."""

from collections.abc import Mapping
from contextlib import suppress

import msgspec
import onnx

from cnnreg.converters.importing import wrapping
from cnnreg.converters.importing.conventions import InputConversion
from cnnreg.converters.importing.convolutional import convolutional_form
from cnnreg.converters.importing.signature import FREE
from cnnreg.converters.importing.trial import TrialRun
from cnnreg.converters.labels import imagenet_labels, imagenet_synsets
from cnnreg.converters.runtime import CpuSession, GraphError
from cnnreg.converters.scratch import scratch_folder
from cnnreg.errors import InputError
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, Manifest, Origin

# Raise it when the same model and options would give other graphs.
REVISION = 2
_INTEGER_OPERATORS = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}


class NotReproducedError(InputError):
    """A graph whose rewrite doesn't give the trial's scores."""


def convert(
    model: onnx.ModelProto,
    feed: InputConversion,
    trial: TrialRun,
    labels: tuple[str, ...],
    details: Mapping[str, object],
) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest, which the caller completes with an origin, and the graphs by their files' names."""
    classifier, batched = _rewrite(model, feed, trial)
    details = {**details, "integer": _is_integer(model), "batched": batched}
    manifest = Manifest(
        network="onnx",
        preprocessing=feed.preprocessing,
        labels=labels,
        synsets=imagenet_synsets() if labels == imagenet_labels() else (),
        activation=trial.activation,
        origin=Origin(kind="imported"),
        details={"import": msgspec.json.decode(msgspec.json.encode(details))},
    )
    graphs = {CLASSIFIER: classifier}
    if batched and (form := convolutional_form(classifier, manifest)):
        graphs[CONVOLUTIONAL], manifest = form
    return manifest, {file: graph.SerializeToString() for file, graph in graphs.items()}


def register(registry: Registry, name: str, manifest: Manifest, contents: Mapping[str, bytes]) -> Version:
    with scratch_folder() as scratch:
        for file, content in contents.items():
            (scratch / file).write_bytes(content)
        return registry.register(name, manifest, {file: scratch / file for file in contents})


def _rewrite(model: onnx.ModelProto, feed: InputConversion, trial: TrialRun) -> tuple[onnx.ModelProto, bool]:
    """The least change that passes the trial, and whether it runs a batch at once."""
    halves = any(weights.data_type == onnx.TensorProto.FLOAT16 for weights in model.graph.initializer)
    tolerance = 2e-2 if halves or _is_integer(model) else 1e-3
    ways: list[wrapping.Batching] = [wrapping.with_free_reshapes, wrapping.one_by_one]
    if feed.tensor.shape[0] == FREE:  # which may be only what it claims
        ways.insert(0, wrapping.as_it_is)
    for batching in ways:
        wrapped = wrapping.wrap(model, feed, trial, batching)
        with suppress(GraphError):
            graph = CpuSession(wrapped.SerializeToString())
            if trial.is_reproduced_by(graph, tolerance):
                _state_features(wrapped, graph, trial)
                return wrapped, batching is not wrapping.one_by_one
    raise NotReproducedError(
        "the model's answers change from run to run, or with its batch: "
        "export it in evaluation mode, with a dynamic batch axis or a batch of one"
    )


def _state_features(model: onnx.ModelProto, graph: CpuSession, trial: TrialRun) -> None:
    """Write the width of `features` into the graph, or drop an output that has no single row for an image."""
    if "features" in graph.outputs:
        rows, width = graph.run({"pixels": trial.pictures[:1]})["features"].shape
        model.graph.output[-1].type.tensor_type.shape.dim[1].dim_value = width
        if rows != 1:
            model.graph.output.pop()


def _is_integer(model: onnx.ModelProto) -> bool:
    return any(node.op_type in _INTEGER_OPERATORS for node in model.graph.node)
