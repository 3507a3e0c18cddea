"""How a foreign model wants its pixels: what the user says, checked against what the graph shows."""

from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from cnnreg.converters.importing.signature import FREE, TensorSpec
from cnnreg.converters.preprocessing import PRESETS, PreprocessingOptions, Size, pair, spelt
from cnnreg.errors import InputError, UsageError
from cnnreg.registry.manifest import Activation, Preprocessing

LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


class Conventions(PreprocessingOptions, frozen=True, kw_only=True):
    """What is stated about a foreign model. The graph or repository gives the rest, or we ask."""

    layout: Literal["nchw", "nhwc"] | None = None
    scores: Literal["logits", "probabilities"] | None = None
    activation: Activation | None = None
    output: str | None = None


class InputConversion(msgspec.Struct, frozen=True, kw_only=True):
    """The way from uint8 RGB pixels to the model's input, with nothing left open."""

    tensor: TensorSpec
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


def settle(tensor: TensorSpec, given: Conventions, labelled: bool) -> InputConversion:
    """Decide how pixels reach `tensor`. One UsageError asks for everything that is missing."""
    given = _with_defaults(given, tensor)
    layout = given.layout or _evident_layout(tensor)
    _, first, middle, last = tensor.shape
    depth, sides = (first, (middle, last)) if layout == "nchw" else (last, (first, middle))
    if layout:
        _check_shape(tensor, layout, depth, sides, given.crop)
    whole = given.resize if given.fit in ("squash", "pad") else None
    crop = given.crop or (sides if FREE not in sides else max(*sides, 0) or whole)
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
    preprocessing = given.resolve(crop, grey=depth == 1)
    return InputConversion(tensor=tensor, layout=layout, channels=channels, preprocessing=preprocessing)


def _with_defaults(given: Conventions, tensor: TensorSpec) -> Conventions:
    given = given.over(PreprocessingOptions())
    if tensor.dtype != "uint8":
        return given
    if given.preset or given.range == 1 or any(given.mean or ()) or set(given.std or ()) - {1}:
        raise UsageError(
            "the model takes uint8 pixels as they are: leave out --preset, --range, --mean and --std"
        )
    return msgspec.structs.replace(given, range=255, mean=(0,), std=(1,))


def _evident_layout(tensor: TensorSpec) -> Literal["nchw", "nhwc"] | None:
    first, last = tensor.shape[1] in (1, 3), tensor.shape[3] in (1, 3)
    if not first and not last and FREE not in (tensor.shape[1], tensor.shape[3]):
        raise InputError(f"the model must take images of one or three channels; it takes {tensor}")
    return None if first == last else "nchw" if first else "nhwc"


def _check_shape(
    tensor: TensorSpec, layout: str, depth: int, sides: tuple[int, int], crop: Size | None
) -> None:
    if depth not in (1, 3, FREE):
        raise UsageError(f"as {layout}, {tensor} has {depth} channels, not one or three: check --layout")
    if crop and any(side not in (FREE, wanted) for side, wanted in zip(sides, pair(crop), strict=True)):
        raise UsageError(f"--crop {spelt(crop)} doesn't fit {tensor}: leave it out")
