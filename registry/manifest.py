"""What a version is. The service knows nothing about a model but its manifest.

Every graph takes `pixels` (uint8 RGB, NHWC, any batch size) and normalises them itself.

| File                 | Input size    | float32 outputs                                              |
|----------------------|---------------|--------------------------------------------------------------|
| `classifier.onnx`    | `crop_size`   | `logits` [N, classes], `features` [N, F]                     |
| `convolutional.onnx` | any, to scale | `score_map` [N, classes, y, x] of logits, its spatial mean   |
|                      |               | `logits`, `features` [N, F], and after average pooling       |
|                      |               | the unpooled `class_maps` [N, classes, y, x]                 |
| `offset.onnx`        | any, to scale | `score_map` at the finer stride of OverFeat's offset pooling |
| `boxes.onnx`         | any, to scale | `objects` and `extents` [N, …, y, x] of a box regressor      |

Only `classifier.onnx` is always there. It has `logits` unless the version is a backbone, which has no labels
and gives only `features`. A graph may also give `unfamiliarity` [N, 1], which is above 1 for an image
unlike those that the version was trained on.
"""

from typing import Any, Literal

import msgspec

FORMAT = 1

CLASSIFIER = "classifier.onnx"
CONVOLUTIONAL = "convolutional.onnx"
OFFSET = "offset.onnx"
BOXES = "boxes.onnx"
ORIGINAL = "original.onnx"  # of an imported version: the graph as it came, with its own inputs
WEIGHTS = "weights.safetensors"
MODEL_FILES = (CLASSIFIER, CONVOLUTIONAL, OFFSET, BOXES, ORIGINAL, WEIGHTS)
MANIFEST_FILE = "manifest.json"  # only in a pulled folder


Fit = Literal["crop", "squash", "pad"]
Interpolation = Literal["bilinear", "bicubic", "lanczos", "nearest"]
Rounding = Literal["down", "nearest"]  # a half goes to the even neighbour, as in Python's `round`
Colours = Literal["srgb", "stored"]
Activation = Literal["softmax", "sigmoid"]


# Defaults are left out of the JSON, so that the fingerprints made from it outlast new fields.
class Preprocessing(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Fit the image to `resize_size`, with an antialiased filter, then cut out `crop_size`.

    | `fit`  | The image is resized                                                                    |
    |--------|-----------------------------------------------------------------------------------------|
    | crop   | in proportion, to cover `resize_size`: for a square, the short side becomes `resize`    |
    | squash | to exactly `resize_size`                                                                |
    | pad    | in proportion, to lie within `resize_size`; what it leaves of a crop is `fill`          |
    """

    resize: int
    crop: int
    # What the graphs do to pixels scaled to [0, 1]; one value each for a grey network.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # Only for sizes that aren't square; `resize` and `crop` are then their heights.
    resize_width: int | None = None
    crop_width: int | None = None
    fit: Fit = "crop"
    fill: tuple[int, int, int] = (0, 0, 0)  # RGB levels
    interpolation: Interpolation = "bilinear"
    # Of the side that follows in proportion. torchvision and Transformers round down; timm, when it pads or
    # the size isn't square, to the nearest.
    size_rounding: Rounding = "down"
    # Of the centre crop's corner. torchvision and timm round to the nearest, Transformers down.
    offset_rounding: Rounding = "nearest"
    # "stored" is Pillow's `open(...).convert("RGB")`: no colour profile, no transparency, no reduced decode.
    colours: Colours = "srgb"

    @property
    def resize_size(self) -> tuple[int, int]:
        """Height and width that an image is resized to."""
        return self.resize, self.resize_width or self.resize

    @property
    def crop_size(self) -> tuple[int, int]:
        """Height and width of the classifier's input."""
        return self.crop, self.crop_width or self.crop


class Grid(msgspec.Struct, frozen=True, kw_only=True):
    """Where a map's cells lie: cell i is centred on input pixel `centre + i * stride`."""

    stride: int
    centre: float


class Origin(msgspec.Struct, frozen=True, kw_only=True):
    """Where the weights came from."""

    kind: Literal["published", "file", "untrained", "trained", "imported", "quantized"]
    source: str | None = None  # an address, or a file's base name
    sha256: str | None = None
    licence: str | None = None
    parent: str | None = None  # an exact reference, such as "resnet18:1"


class Blob(msgspec.Struct, frozen=True):
    sha256: str
    size: int


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    network: str  # a catalogue name, or "onnx" for an imported graph
    network_options: dict[str, str] = {}  # such as {"shortcut": "A"}
    preprocessing: Preprocessing
    labels: tuple[str, ...]
    synsets: tuple[str, ...] = ()  # WordNet ids, one per label, where the classes are ImageNet's
    activation: Activation = "softmax"  # from logits to scores; sigmoids are independent of each other
    default_protocol: str = "center"
    thresholds: dict[str, float] = {}  # of adaptive protocols, in place of their usual ones; `tune` overrides
    scales: tuple[int, ...] = ()  # the short sides that `multi-scale` uses unless told
    score_grid: Grid | None = None  # of the convolutional graph's `score_map`
    class_grid: Grid | None = None  # of its `class_maps`
    origin: Origin
    # Equal for versions made from the same inputs, so that making one again returns the first.
    fingerprint: str | None = None
    details: dict[str, Any] = {}  # by maker: "training", "quantization", "import"
    files: dict[str, Blob] = {}  # filled in by the registry

    @property
    def trained(self) -> bool:
        return self.origin.kind != "untrained"

    def aligned(self, grid: Grid) -> Grid:
        """Move a map's cells to where they belong on the picture.

        Padding can put a score's field off its crop's middle, by 16 pixels in a ResNet. But the network
        learnt to judge the crop, and its maps fit objects better when they are moved there.
        """
        assert self.score_grid is not None
        shift = (self.preprocessing.crop - 1) / 2 - self.score_grid.centre
        return Grid(stride=grid.stride, centre=grid.centre + shift)
