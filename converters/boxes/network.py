"""The box head, the trunk that it reads, and their graph."""

from dataclasses import dataclass

import onnx
import torch
from torch import Tensor, nn

from cnnreg.converters.convolutional import Convolutional, Layers, convolutional
from cnnreg.converters.geometry import Map, output_maps
from cnnreg.converters.graphs import Graph
from cnnreg.converters.networks import Network
from cnnreg.converters.networks.layers import relu

WIDTH = 48
# Together these see 15 × 15 cells, about twice the window of a network for 224 pixels.
DILATIONS = (1, 2, 4)
# A wide map is mostly class detectors, by which the head could learn each image by heart. So a training
# step sees only about this many of its channels.
CHANNELS_SEEN = 256


class BoxHead(nn.Module):
    """The paper's head is one layer as large as the window: on ResNet-50's map, 411 million weights.

    This one narrows the map first and pads it, so that a few hundred images suffice, and every cell answers.
    """

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(max(0, 1 - CHANNELS_SEEN / channels))
        self.body = nn.Sequential(nn.Conv2d(channels, WIDTH, 1, bias=False), nn.BatchNorm2d(WIDTH), relu())
        for step in DILATIONS:
            convolution = nn.Conv2d(WIDTH, WIDTH, 3, padding=step, dilation=step, bias=False)
            self.body.extend([convolution, nn.BatchNorm2d(WIDTH), relu()])
        self.objects = nn.Conv2d(WIDTH, 1 + classes, 1)
        self.extents = nn.Conv2d(WIDTH, 4, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.body(self.dropout(features))
        return self.objects(hidden), self.extents(hidden)


@dataclass(frozen=True)
class Backbone:
    """A network's convolutional form, cut after its last map of features."""

    form: Convolutional
    trunk: Layers
    top: Layers
    features: Map

    @classmethod
    def of(cls, network: Network, crop: int) -> Backbone:
        form, maps, names = convolutional(network, crop), output_maps(network, crop), list(network.layers())
        cut = next(at for at, name in enumerate(names) if maps[name].side == 1 or name == form.output_name)
        trunk = {name: form.layers[name] for name in names[:cut]}
        top = {name: layer for name, layer in form.layers.items() if name not in trunk}
        return cls(form, trunk, top, maps[names[cut - 1]])

    def trunk_graph(self) -> onnx.ModelProto:
        graph, features = self._start_graph()
        return graph.finish(features=(features, [self.features.channels, "map_rows", "map_columns"]))

    def graph(self, head: BoxHead, *, scores: bool) -> onnx.ModelProto:
        graph, features = self._start_graph()
        hidden = graph.layers(
            {f"boxes.{name}": layer for name, layer in head.body.named_children()}, features
        )
        outputs = {
            name: (
                graph.layers({f"boxes.{name}": layer}, hidden),
                [layer.out_channels, "map_rows", "map_columns"],
            )
            for name, layer in (("objects", head.objects), ("extents", head.extents))
        }
        if scores:
            outputs["score_map"] = graph.layers(self.top, features), ["classes", "rows", "columns"]
        return graph.finish(**outputs)  # type: ignore[arg-type]

    @torch.no_grad()
    def outputs(self, head: BoxHead, images: Tensor) -> dict[str, Tensor]:
        """What `graph` must give."""
        features = nn.Sequential(self.form.preprocess, *self.trunk.values())(images)
        objects, extents = head.to(features.dtype)(features)
        return {
            "objects": objects,
            "extents": extents,
            "score_map": nn.Sequential(*self.top.values())(features),
        }

    def _start_graph(self) -> tuple[Graph, str]:
        graph = Graph(("height", "width"))
        return graph, graph.layers(self.trunk, graph.preprocess(self.form.preprocess))
