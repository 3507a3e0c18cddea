"""The fully-convolutional form of a classifier graph that ends in global pooling.

The pooling becomes a window that slides, and the head, which worked on one vector for each image, is
rewritten to work on each cell of a map.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from msgspec.structs import replace
from numpy.typing import NDArray

from cnnreg.converters.importing.building import (
    RESHAPING,
    Builder,
    computed_from,
    name_output,
    spatial_axes,
    to_proto,
)
from cnnreg.converters.importing.trial import made_up_pictures
from cnnreg.converters.runtime import CpuSession, GraphError, exposing
from cnnreg.registry.manifest import Grid, Manifest
from cnnreg.service.inference.protocols import MAX_SCALE

Shapes = Mapping[str | None, tuple[int, ...]]

# Pixels added to the crop's height and width, to see that any size runs. Every usual stride divides 192.
_TALLER, _WIDER = 37, 192
_TOLERANCE = 2e-2  # of the largest logit: room for half-precision and integer graphs
# The short sides of `multi-scale`, in sevenths of the crop: 224 to 320 for a crop of 224.
_SCALE_SEVENTHS = (7, 8, 9, 10)
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Tanh"),
    *(
        "Relu",
        "LeakyRelu",
        "PRelu",
        "Elu",
        "Selu",
        "Gelu",
        "Sigmoid",
        "HardSigmoid",
        "HardSwish",
        "Softplus",
        "Mish",
    ),
}


class _Pooling(NamedTuple):
    node: ir.Node
    side: int  # of the map that it reads in a crop
    channels_last: bool


def convolutional_form(
    classifier: onnx.ModelProto, manifest: Manifest
) -> tuple[onnx.ModelProto, Manifest] | None:
    """The graph, and the manifest with its scales and grids. None if the network has no such form."""
    crop = manifest.preprocessing.crop
    if not manifest.labels or manifest.preprocessing.crop_size != (crop, crop) or crop > MAX_SCALE:
        return None
    model = ir.from_proto(classifier)
    if not any(map(spatial_axes, model.graph)):
        return None
    pictures = made_up_pictures(crop, crop)
    probed = [
        value.name
        for node in model.graph
        if spatial_axes(node)
        for value in (node.inputs[0], node.outputs[0])
        if value and value.producer() and value.name
    ]
    found = exposing(classifier, probed).run({"pixels": pictures})
    shapes: Shapes = {name: array.shape for name, array in found.items()}
    pooling = _last_global_pooling(model.graph, shapes)
    if pooling is None:
        return None

    try:
        _slide(model.graph, pooling, shapes)
        form = to_proto(model)
        graph = CpuSession(form.SerializeToString())
        same = graph.run({"pixels": pictures})
        larger = graph.run({"pixels": made_up_pictures(crop + _TALLER, crop + _WIDER)[:1]})
    except _CannotSlideError, GraphError:
        return None
    count, _, _, columns = larger["score_map"].shape
    if count != 1 or columns == 1 or _WIDER % (columns - 1) or not _agree(same["logits"], found["logits"]):
        return None
    stride, centre = _WIDER // (columns - 1), (crop - 1) / 2
    return form, replace(
        manifest,
        scales=tuple(sorted({min(crop * sevenths // 7, MAX_SCALE) for sevenths in _SCALE_SEVENTHS})),
        score_grid=Grid(stride=stride, centre=centre),
        class_grid=Grid(stride=stride, centre=centre - (pooling.side - 1) * stride / 2),
    )


def _last_global_pooling(graph: ir.Graph, shapes: Shapes) -> _Pooling | None:
    needed = {value for value in graph.outputs if value.name == "logits"}
    for node in reversed(graph):
        if needed.isdisjoint(node.outputs):
            continue
        needed.update(filter(None, node.inputs))
        axes, source = spatial_axes(node), node.inputs[0] if node.inputs else None
        if axes in ({2, 3}, {1, 2}) and source and len(shape := shapes.get(source.name, ())) == 4:
            height, width = (shape[axis] for axis in sorted(axes or ()))
            if height == width > 1 and np.prod(shapes[node.outputs[0].name]) * height * width == np.prod(
                shape
            ):
                return _Pooling(node, height, channels_last=axes == {1, 2})
    return None


def _slide(graph: ir.Graph, pooling: _Pooling, shapes: Shapes) -> None:
    """Rewrite the graph. `class_maps` is the head applied to each cell of the map before the pooling."""
    build, pooled, maps = Builder(), pooling.node.outputs[0], pooling.node.inputs[0]
    assert maps is not None
    if pooling.channels_last:
        maps = build("Transpose", maps, perm=[0, 3, 1, 2])
    operator = "MaxPool" if "Max" in pooling.node.op_type else "AveragePool"
    windows = build(operator, maps, kernel_shape=[pooling.side] * 2)
    variable, in_head = computed_from(graph, graph.inputs), computed_from(graph, [pooled])
    by_window, by_cell = (_SlidingHead(build, variable, {pooled: each}) for each in (windows, maps))

    given = {value.name or "": value for value in graph.outputs}
    classes = shapes["logits"][1]
    outputs = [name_output(by_window.output(given["logits"]), "score_map", ["n", classes, "rows", "columns"])]
    for name, value in given.items():
        if value in in_head:
            value.name = f"{name}_of_a_crop"
            value = name_output(build.spatial_mean(by_window.map_of(value)), name, ["n", shapes[name][1]])
        outputs.append(value)
    class_maps = by_cell.output(given["logits"])
    outputs.append(name_output(class_maps, "class_maps", ["n", classes, "map_rows", "map_columns"]))
    for node in graph:
        for value in node.outputs:
            value.shape = value.shape if value in outputs else None
    graph.extend(build.nodes)
    graph.outputs[:] = outputs
    graph.inputs[0].shape = ir.Shape(["n", "height", "width", 3])


class _CannotSlideError(Exception):
    """A head that reads more than the pooling gives, or has an operator with no form for maps."""


@dataclass(frozen=True)
class _SlidingHead:
    """Builds, for each of a head's vectors [N, C], the map [N, C, y, x] that has one in each cell."""

    build: Builder
    variable: Set[ir.Value]  # all that depend on the pixels
    maps: dict[ir.Value, ir.Value]  # those built so far, beginning with the pooling's

    def output(self, value: ir.Value) -> ir.Value:
        return self.build("Identity", self.map_of(value))

    def map_of(self, value: ir.Value) -> ir.Value:
        if value not in self.variable:
            return self.build("Reshape", value, np.array([-1, 1, 1]))
        if value not in self.maps:
            if (node := value.producer()) is None:
                raise _CannotSlideError
            self.maps[value] = self._on_maps(node)
        return self.maps[value]

    def _on_maps(self, node: ir.Node) -> ir.Value:
        build, operator = self.build, node.op_type
        first, *others = filter(None, node.inputs)
        settings = {name: each.value for name, each in node.attributes.items()}
        if operator in _ELEMENTWISE:
            return build(operator, *map(self.map_of, (first, *others)), **settings)
        if operator == "Concat":
            return build(operator, *map(self.map_of, (first, *others)), axis=1)
        if operator in RESHAPING - {"Cast"} or operator == "GlobalAveragePool":
            return self.map_of(first)
        if not self.variable.isdisjoint(others):
            raise _CannotSlideError
        maps, vector = self.map_of(first), np.array([-1])
        match operator:
            case "Conv" if (
                set(settings.get("pads", [0])) == {0} and settings.get("auto_pad", "NOTSET") == "NOTSET"
            ):
                return build("Conv", maps, *others, group=settings.get("group", 1))
            case "Gemm" | "MatMul":
                matrix = others[0] if settings.get("transB") else build("Transpose", others[0], perm=[1, 0])
                biases = (build("Reshape", bias, vector) for bias in others[1:])
                return build("Conv", maps, build("Reshape", matrix, np.array([0, 0, 1, 1])), *biases)
            case "Softmax" | "LogSoftmax":
                return build(operator, maps, axis=1)
            case "ReduceMean" | "ReduceL2" if "axes" in settings:  # as in a normalisation that is spelt out
                return build(operator, maps, axes=[1])
            case "ReduceMean" | "ReduceL2":
                return build(operator, maps, np.array([1]))
            case "LayerNormalization":
                cells = build("Transpose", maps, perm=[0, 2, 3, 1])
                factors = (build("Reshape", each, vector) for each in others)
                return build(
                    "Transpose",
                    build(operator, cells, *factors, **settings | {"axis": -1}),
                    perm=[0, 3, 1, 2],
                )
            case "BatchNormalization" | "Clip" | "Cast" | "QuantizeLinear" | "DequantizeLinear":
                return build(operator, maps, *node.inputs[1:], **settings)
        raise _CannotSlideError


def _agree(found: NDArray[np.float32], expected: NDArray[np.float32]) -> bool:
    margin = _TOLERANCE * np.abs(expected).max()
    return found.shape == expected.shape and np.allclose(found, expected, rtol=0, atol=margin)
