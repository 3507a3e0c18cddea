"""How a foreign model wants its pixels: what the user says, checked against what the graph shows."""

import math
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from cnnreg.converters.importing.signature import FREE, Tensor
from cnnreg.errors import InputError, UsageError
from cnnreg.registry.manifest import Preprocessing

LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
LARGEST_SIDE = 2048
# Photo models are tested on the middle 224 of 256 pixels; models of thumbnails on the whole image.
_SMALLEST_PHOTO_CROP = 128


class Conventions(msgspec.Struct, frozen=True, kw_only=True):
    """None is for the graph to show, or else is asked for.

    The model gets `(level - mean) / std`, where levels run from 0 to `range`, in `channels` order.
    """

    preset: str | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    channels: Literal["rgb", "bgr"] | None = None
    range: Literal[1, 255] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    crop: int | None = None
    resize: int | None = None
    scores: Literal["logits", "probabilities"] | None = None
    output: str | None = None


PRESETS = {
    "torchvision": Conventions(
        channels="rgb", range=1, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    ),
    "caffe": Conventions(channels="bgr", range=255, mean=(103.939, 116.779, 123.68), std=(1,)),
    "inception": Conventions(channels="rgb", range=1, mean=(0.5,), std=(0.5,)),
}


class Feed(msgspec.Struct, frozen=True, kw_only=True):
    """The way from uint8 RGB pixels to the model's input, with nothing left open."""

    tensor: Tensor
    layout: Literal["nchw", "nhwc"]
    channels: Literal["rgb", "bgr", "grey"]
    preprocessing: Preprocessing

    @property
    def batch(self) -> int:
        """How many images the model takes at once; one, if it says that any number will do."""
        return max(self.tensor.shape[0], 1)

    @property
    def shift(self) -> NDArray[np.float32]:
        return np.array(self.preprocessing.mean, np.float32) * 255

    @property
    def gain(self) -> NDArray[np.float32]:
        return np.array([1 / (255 * std) for std in self.preprocessing.std], np.float32)

    def prepare(self, pixels: NDArray[np.uint8]) -> NDArray[np.generic]:
        levels = pixels @ LUMA if self.channels == "grey" else pixels
        levels = (levels - self.shift) * self.gain
        levels = levels[..., ::-1] if self.channels == "bgr" else levels
        levels = levels.transpose(0, 3, 1, 2) if self.layout == "nchw" else levels
        return np.ascontiguousarray(
            levels.round() if self.tensor.dtype == "uint8" else levels, self.tensor.dtype
        )


def settle(tensor: Tensor, given: Conventions, labelled: bool) -> Feed:
    """Raises one UsageError that asks for everything that is missing."""
    given = _with_defaults(given, tensor)
    layout = given.layout or _evident_layout(tensor)
    _, first, middle, last = tensor.shape
    depth, sides = (first, {middle, last}) if layout == "nchw" else (last, {first, middle})
    sides -= {FREE}
    if layout:
        _check_shape(tensor, layout, depth, sides, given.crop)
    crop = given.crop or max(sides, default=None)
    questions = {
        "--labels FILE|imagenet|numbers": not labelled,
        "--layout nchw|nhwc": layout is None,
        "--crop PIXELS": crop is None,
        "--channels rgb|bgr": given.channels is None and depth != 1,
        "--range 1|255": given.range is None,
        "--mean M,M,M (0 for none)": given.mean is None,
        "--std S,S,S (1 for none)": given.std is None,
    }
    if asked := [option for option, missing in questions.items() if missing]:
        shortcut = f"; --preset {'|'.join(PRESETS)} sets the usual pixel values" if given.mean is None else ""
        raise UsageError(
            f"the model takes {tensor} and doesn't show the rest: give {', '.join(asked)}{shortcut}"
        )
    assert layout and crop  # noqa: PT018
    channels: Literal["rgb", "bgr", "grey"] = "grey" if depth == 1 else given.channels or "rgb"
    mean, std = _in_rgb_of_one(given, channels)
    resize = given.resize or (crop * 256 // 224 if crop >= _SMALLEST_PHOTO_CROP else crop)
    if not 1 <= crop <= resize <= LARGEST_SIDE:
        raise UsageError(f"--resize must lie between the crop, {crop}, and {LARGEST_SIDE}; it is {resize}")
    preprocessing = Preprocessing(resize=resize, crop=crop, mean=mean, std=std)
    return Feed(tensor=tensor, layout=layout, channels=channels, preprocessing=preprocessing)


def _with_defaults(given: Conventions, tensor: Tensor) -> Conventions:
    if given.preset and given.preset not in PRESETS:
        raise UsageError(f"there is no preset {given.preset!r}; there are {', '.join(PRESETS)}")
    defaults = PRESETS[given.preset] if given.preset else Conventions()
    said = {name: value for name, value in msgspec.structs.asdict(given).items() if value is not None}
    if tensor.dtype != "uint8":
        return msgspec.structs.replace(defaults, **said)
    if given.preset or given.range == 1 or any(given.mean or ()) or set(given.std or ()) - {1}:
        raise UsageError(
            "the model takes uint8 pixels as they are: leave out --preset, --range, --mean and --std"
        )
    return msgspec.structs.replace(given, range=255, mean=(0,), std=(1,))


def _evident_layout(tensor: Tensor) -> Literal["nchw", "nhwc"] | None:
    first, last = tensor.shape[1] in (1, 3), tensor.shape[3] in (1, 3)
    if not first and not last and FREE not in (tensor.shape[1], tensor.shape[3]):
        raise InputError(f"the model must take images of one or three channels; it takes {tensor}")
    return None if first == last else "nchw" if first else "nhwc"


def _check_shape(tensor: Tensor, layout: str, depth: int, sides: set[int], crop: int | None) -> None:
    if depth not in (1, 3, FREE):
        raise UsageError(f"as {layout}, {tensor} has {depth} channels, not one or three: check --layout")
    if len(sides) > 1:
        raise InputError(f"the model must take square images; it takes {tensor}")
    if crop and sides - {crop}:
        raise UsageError(f"--crop {crop} doesn't fit {tensor}: leave it out")


def _in_rgb_of_one(given: Conventions, channels: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and std as a manifest has them: by RGB channel, of levels from 0 to 1."""
    mean, std, white = given.mean or (), given.std or (), given.range or 1
    depth = 1 if channels == "grey" else 3
    if {len(mean), len(std)} - {1, depth} or not all(map(math.isfinite, mean + std)) or min(std) <= 0:
        count = "one number" if depth == 1 else "one number or three"
        raise UsageError(f"--mean and --std each take {count} for this model, and --std must be above 0")
    if max(*mean, *std) > white or (white == 255 and (0 < max(mean) < 1 or min(std) < 1)):
        raise UsageError(
            f"--mean and --std don't suit levels from 0 to {white}: check --range, and that --std divides"
        )

    def convert(values: tuple[float, ...]) -> tuple[float, ...]:
        ordered = values[::-1] if channels == "bgr" else values
        return tuple(value / white for value in ordered) * (depth // len(values))

    return convert(mean), convert(std)
