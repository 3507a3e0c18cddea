"""Writes networks as ONNX graphs, a node or so for each layer.

torch's own exporter spends seconds tracing each graph, and makes a subgraph of each LRN.
These networks are plain sequences and need no tracing. `checks` holds the result to torch.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from cnnreg.converters.convolutional import Convolutional
from cnnreg.converters.geometry import pooling_window
from cnnreg.converters.networks import Network
from cnnreg.converters.networks.layers import Inception, Maxout, PaddedShortcut, Residual
from cnnreg.converters.networks.network import flatten
from cnnreg.converters.networks.preprocessing import CONTRAST_FLOOR, MeanImage, Normalize, Whiten
from cnnreg.converters.preprocessing import Size, pair

OPSET = 17
IR_VERSION = 8
_END = np.iinfo(np.int64).max

Shape = Sequence[int | str]


def fixed_graph(network: Network, crop: Size) -> onnx.ModelProto:
    graph, layers = Graph(pair(crop)), network.layers()
    logits = graph.layers(layers, graph.preprocess(network.preprocess))
    classes, width = _weight(layers[network.output_name]).shape[:2]
    features = graph.inputs[network.output_name]
    if isinstance(layers[network.output_name], nn.Conv2d):
        features = graph.spatial_mean("mean_features", features)
    return graph.finish(logits=(logits, [classes]), features=(features, [width]))


def convolutional_graph(form: Convolutional, logits: bool = True) -> onnx.ModelProto:
    graph = Graph(("height", "width"))
    scores = graph.layers(form.layers, graph.preprocess(form.preprocess))
    classes, width = _weight(form.layers[form.output_name]).shape[:2]
    outputs: dict[str, tuple[str, Shape]] = {"score_map": (scores, [classes, "rows", "columns"])}
    if logits:
        outputs["logits"] = graph.spatial_mean("mean_scores", scores), [classes]
    outputs["features"] = graph.spatial_mean("mean_features", graph.inputs[form.output_name]), [width]
    if form.pool_name:
        maps = graph.layers(form.after_pool, graph.inputs[form.pool_name])
        outputs["class_maps"] = maps, [classes, "map_rows", "map_columns"]
    return graph.finish(**outputs)


class Graph:
    """A graph being written. Methods take and return the names of tensors, which follow the layers'."""

    def __init__(self, size: Shape) -> None:
        self.inputs: dict[str, str] = {}  # the tensor that each layer reads
        self._size = size
        self._taken: set[str] = set()
        pixels = helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["batch", *size, 3])
        self._model = helper.make_model(
            helper.make_graph([], "cnnreg", [pixels], []),
            producer_name="cnnreg",
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
        )

    def finish(self, **outputs: tuple[str, Shape]) -> onnx.ModelProto:
        """Name the outputs, each given as a tensor and its shape after the batch."""
        renamed = {tensor: name for name, (tensor, _) in outputs.items()}
        for node in self._model.graph.node:
            node.input[:] = [renamed.get(tensor, tensor) for tensor in node.input]
            node.output[:] = [renamed.get(tensor, tensor) for tensor in node.output]
        for name, (_, shape) in outputs.items():
            output = helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])
            self._model.graph.output.append(output)
        return self._model

    def node(self, operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        while name in self._taken:  # a layer that is applied twice
            name += "_again"
        self._taken.add(name)
        self._model.graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, value: Tensor | Sequence[int]) -> str:
        if name not in self._taken:
            self._taken.add(name)
            array = value.detach().numpy() if isinstance(value, Tensor) else np.array(value, np.int64)
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            # Made in place, since one tensor can be 400 MB.
            self._model.graph.initializer.add(
                name=name, data_type=kind, dims=array.shape, raw_data=array.tobytes()
            )
        return name

    def spatial_mean(self, name: str, x: str) -> str:
        return self.node("Flatten", name, self.node("GlobalAveragePool", f"{name}.pool", x))

    def preprocess(self, step: Normalize) -> str:
        x = self.node("Transpose", "planes", "pixels", perm=[0, 3, 1, 2])
        x = self.node("Cast", "levels", x, to=TensorProto.FLOAT)
        if step.grey:
            x = self.node("Conv", "grey", x, self.constant("luma", step.luma[None]), kernel_shape=[1, 1])
        x = self.node("Sub", "centred", x, self.constant("mean", 255 * step.shift[None]))
        x = self.node("Mul", "normalized", x, self.constant("inverse_std", 1 / (255 * step.scale[None])))
        if isinstance(step, MeanImage):
            return self._subtract_image(step, x)
        if isinstance(step, Whiten):
            return self._whiten(step, x)
        return x

    def layers(self, layers: Mapping[str, nn.Module], x: str) -> str:
        """Layers in sequence, with each batch normalisation folded into the convolution before it."""
        modules, folded = list(layers.values()), None
        for (name, layer), following in zip_longest(layers.items(), modules[1:]):
            self.inputs[name] = x
            if isinstance(layer, nn.Conv2d):
                folded = following if isinstance(following, nn.BatchNorm2d) else None
                x = self._convolution(name, layer, folded, x)
            elif layer is not folded:
                x = self._layer(name, layer, x)
        return x

    def _layer(self, name: str, layer: nn.Module, x: str) -> str:
        match layer:
            case nn.Dropout() | nn.Identity():
                return x
            case nn.ReLU():
                return self.node("Relu", name, x)
            case nn.Flatten():
                return self.node("Flatten", name, x)
            case nn.Linear():
                return self.node("Gemm", name, x, *self._weights(name, layer.weight, layer.bias), transB=1)
            case nn.MaxPool2d():
                return self.node("MaxPool", name, x, **_pooling(layer))
            case nn.AvgPool2d():
                counted = layer.count_include_pad and layer.padding != 0
                return self.node("AveragePool", name, x, count_include_pad=int(counted), **_pooling(layer))
            case nn.AdaptiveAvgPool2d(output_size=1):
                return self.node("GlobalAveragePool", name, x)
            case nn.LocalResponseNorm(size=size, alpha=alpha, beta=beta, k=k):
                return self.node("LRN", name, x, size=size, alpha=alpha, beta=beta, bias=float(k))
            case nn.ZeroPad2d(padding=(left, right, top, bottom)):
                return self._pad(name, x, [0, 0, top, left, 0, 0, bottom, right])
            case Maxout(pieces=pieces):
                slices = [self._every(f"{name}.piece{i}", x, pieces, [1], first=i) for i in range(pieces)]
                return self.node("Max", name, *slices)
            case PaddedShortcut():
                sampled = self._every(f"{name}.sample", x, layer.stride, [2, 3])
                return self._pad(name, sampled, [0, 0, 0, 0, 0, layer.extra, 0, 0])
            case Inception():
                branches = [self._nested(f"{name}.{key}", branch, x) for key, branch in layer.items()]
                return self.node("Concat", name, *branches, axis=1)
            case Residual():
                shortcut = self._nested(f"{name}.downsample", layer.downsample, x)
                branch = self.layers({f"{name}.{key}": step for key, step in layer.branch.items()}, x)
                return self.node("Relu", name, self.node("Add", f"{name}.sum", branch, shortcut))
        raise TypeError(f"there is no ONNX form here for {name}: {layer}")

    def _nested(self, name: str, module: nn.Module, x: str) -> str:
        return self.layers(dict(flatten(module, name)), x)

    def _convolution(self, name: str, conv: nn.Conv2d, bn: nn.BatchNorm2d | None, x: str) -> str:
        weight, bias = conv.weight, conv.bias
        if bn is not None:
            mean, variance = bn.get_buffer("running_mean"), bn.get_buffer("running_var")
            weight, bias = fuse_conv_bn_weights(weight, bias, mean, variance, bn.eps, bn.weight, bn.bias)
        return self.node(
            "Conv",
            name,
            x,
            *self._weights(name, weight, bias),
            kernel_shape=conv.kernel_size,
            strides=conv.stride,
            pads=conv.padding * 2,
            dilations=conv.dilation,
            group=conv.groups,
        )

    def _weights(self, name: str, weight: Tensor, bias: Tensor | None) -> list[str]:
        given = {"weight": weight, "bias": bias}
        return [self.constant(f"{name}.{key}", value) for key, value in given.items() if value is not None]

    def _pad(self, name: str, x: str, pads: Sequence[int]) -> str:
        return self.node("Pad", name, x, self.constant(f"{name}.pads", pads))

    def _every(self, name: str, x: str, step: int, axes: list[int], first: int = 0) -> str:
        count = len(axes)
        bounds = {"starts": [first] * count, "ends": [_END] * count, "axes": axes, "steps": [step] * count}
        return self.node("Slice", name, x, *(self.constant(f"{name}.{key}", bounds[key]) for key in bounds))

    def _subtract_image(self, step: MeanImage, x: str) -> str:
        image = self.constant("mean_image", step.remainder)
        if list(step.remainder.shape[2:]) != list(self._size):
            leading = self.constant("mean_image.leading", step.remainder.shape[:2])
            size = self.node("Shape", "mean_image.size", x, start=2)
            shape = self.node("Concat", "mean_image.shape", leading, size, axis=0)
            image = self.node("Resize", "mean_image.stretched", image, "", "", shape, mode="linear")
        return self.node("Sub", "less_mean_image", x, image)

    def _whiten(self, step: Whiten, x: str) -> str:
        ones = self.constant("contrast.scale", torch.ones_like(step.centre))
        offset = self.constant("contrast.bias", -step.centre)
        x = self.node("Flatten", "rows_of_pixels", x)
        x = self.node("LayerNormalization", "contrast", x, ones, offset, epsilon=CONTRAST_FLOOR)
        x = self.node("Gemm", "whitened_rows", x, self.constant("whitening", step.matrix))
        shape = self.constant("whitened.shape", [-1, len(step.mean), *map(int, self._size)])
        return self.node("Reshape", "whitened", x, shape)


def _pooling(pool: nn.MaxPool2d | nn.AvgPool2d) -> dict[str, Any]:
    kernel, stride, pad = pooling_window(pool)
    window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
    return {**window, "ceil_mode": int(pool.ceil_mode)}


def _weight(layer: nn.Module) -> Tensor:
    return layer.get_parameter("weight")
