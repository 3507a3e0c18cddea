"""The fully-convolutional form of a classifier graph that ends in global pooling.

The pooling becomes a window that slides. Each of its cells then goes through the head as if it were an
image of the batch, so the head can be of any kind and needs no change.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from msgspec.structs import replace
from onnx_ir.passes import common as passes

from cnnreg.converters.importing.building import Builder, computed_from, name_output, spatial_axes, to_proto
from cnnreg.converters.importing.trial import made_up_pictures
from cnnreg.converters.runtime import Graph, GraphError, exposing
from cnnreg.registry.manifest import Grid, Manifest
from cnnreg.service.inference.protocols import MAX_SCALE

Shapes = Mapping[str | None, tuple[int, ...]]

# Pixels added to the crop's height and width, to see that any size runs. Every usual stride divides 192.
_TALLER, _WIDER = 37, 192
_TOLERANCE = 2e-2  # of the largest logit: room for half-precision and integer graphs
# The short sides of `multi-scale`, in sevenths of the crop: 224 to 320 for a crop of 224.
_SCALE_SEVENTHS = (7, 8, 9, 10)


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
        if spatial_axes(node) or node.op_type == "Reshape"
        for value in (node.inputs[0], node.outputs[0])
        if value and value.producer() and value.name
    ]
    found = exposing(classifier, probed).run({"pixels": pictures})
    shapes: Shapes = {name: array.shape for name, array in found.items()}
    pooling = _last_global_pooling(model.graph, shapes)
    if pooling is None or not _slide(model, pooling, shapes):
        return None

    with suppress(GraphError):
        graph = Graph(to_proto(model).SerializeToString())
        same, larger = (
            graph.run({"pixels": pixels})
            for pixels in (pictures, made_up_pictures(crop + _TALLER, crop + _WIDER)[:1])
        )
        count, _, _, columns = larger["score_map"].shape
        if (
            count != 1
            or columns == 1
            or _WIDER % (columns - 1)
            or not _agree(same["logits"], found["logits"])
        ):
            return None
        stride, centre = _WIDER // (columns - 1), (crop - 1) / 2
        # A cell's scores are its share of the answer only where the head is linear.
        linear = _agree(same["class_maps"].mean(axis=(2, 3)), found["logits"])
        if not linear:
            model.graph.outputs.pop()
        return to_proto(model), replace(
            manifest,
            scales=tuple(sorted({min(crop * sevenths // 7, MAX_SCALE) for sevenths in _SCALE_SEVENTHS})),
            score_grid=Grid(stride=stride, centre=centre),
            class_grid=Grid(stride=stride, centre=centre - (pooling.side - 1) * stride / 2)
            if linear
            else None,
        )
    return None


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


def _slide(model: ir.Model, pooling: _Pooling, shapes: Shapes) -> bool:
    """Rewrite the graph, with `class_maps` as its last output, unless something bypasses the pooling."""
    graph, build = model.graph, Builder()
    pooled, maps = pooling.node.outputs[0], pooling.node.inputs[0]
    in_head = computed_from(graph, [pooled])
    head = [node for node in graph if node is not pooling.node and node.outputs[0] in in_head]
    for node in head:
        if node.op_type == "Reshape":  # its target may hold the number of images, which cells outnumber
            target = np.array([-1, *shapes[node.outputs[0].name][1:]])
            node.replace_input_with(1, build("Constant", value=ir.tensor(target)))
            node.attributes.pop("allowzero", None)
    graph.extend(build.nodes)
    passes.RemoveUnusedNodesPass()(model)
    head = [node for node in head if node.graph is graph]
    outside = computed_from(graph, graph.inputs) - in_head
    if maps is None or any(outside.intersection(node.inputs) for node in head):
        return False

    build = Builder()
    if pooling.channels_last:
        maps = build("Transpose", maps, perm=[0, 3, 1, 2])
    operator = "MaxPool" if "Max" in pooling.node.op_type else "AveragePool"
    windows = build(operator, maps, kernel_shape=[pooling.side] * 2)
    given = {value.name or "": value for value in graph.outputs}
    from_head = {name: value for name, value in given.items() if value in in_head}
    by_window = _at_each_cell(build, windows, pooled, head, from_head, shapes)
    by_cell = _at_each_cell(build, maps, pooled, head, {"logits": given["logits"]}, shapes)

    classes = shapes["logits"][1]
    outputs = [name_output(by_window["logits"], "score_map", ["n", classes, "rows", "columns"])]
    for name, value in given.items():
        if name in from_head:
            value.name = f"{name}_of_a_crop"
            value = name_output(build.spatial_mean(by_window[name]), name, ["n", shapes[name][1]])
        outputs.append(value)
    outputs.append(name_output(by_cell["logits"], "class_maps", ["n", classes, "map_rows", "map_columns"]))
    for node in graph:
        for value in node.outputs:
            value.shape = value.shape if value in outputs else None
    graph.extend(build.nodes)
    graph.outputs[:] = outputs
    graph.inputs[0].shape = ir.Shape(["n", "height", "width", 3])
    graph.sort()
    return True


def _at_each_cell(
    build: Builder,
    maps: ir.Value,
    pooled: ir.Value,
    head: Sequence[ir.Node],
    outputs: Mapping[str, ir.Value],
    shapes: Shapes,
) -> dict[str, ir.Value]:
    """Maps of the head's outputs: a copy of it reads each cell of `maps` in place of `pooled`."""
    cells = build("Transpose", maps, perm=[0, 2, 3, 1])
    copies: dict[ir.Value | None, ir.Value] = {
        pooled: build("Reshape", cells, np.array([-1, *shapes[pooled.name][1:]]))
    }
    for node in head:
        inputs = [copies.get(value, value) for value in node.inputs]
        copy = ir.Node("", node.op_type, inputs, node.attributes.values(), num_outputs=len(node.outputs))
        build.nodes.append(copy)
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    places = build("Slice", build("Shape", cells), np.array([0]), np.array([3]))
    layout = build("Concat", places, np.array([-1]), axis=0)
    return {
        name: build("Transpose", build("Reshape", copies[value], layout), perm=[0, 3, 1, 2])
        for name, value in outputs.items()
    }


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Whether two sets of logits differ only by a constant for each picture, and by rounding."""
    if found.shape != expected.shape:
        return False
    found, expected = (each - each.mean(axis=1, keepdims=True) for each in (found, expected))
    return np.allclose(found, expected, rtol=0, atol=_TOLERANCE * np.abs(expected).max() + 1e-6)
