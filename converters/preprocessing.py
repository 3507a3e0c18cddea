"""How a model wants its pixels, as a user or a repository states it, and the manifest's form of that."""

import math
from typing import Any, Literal, Self, get_args

import msgspec
from msgspec.structs import asdict, replace

from cnnreg.errors import UsageError
from cnnreg.registry.manifest import Colours, Fit, Interpolation, Preprocessing, Rounding

LARGEST_SIDE = 2048
# Photo models are tested on the middle 224 of 256 pixels; models of thumbnails on the whole image.
_SMALLEST_PHOTO_CROP = 128
_GEOMETRY = ("crop", "resize", "fit", "interpolation", "fill", "size_rounding", "offset_rounding")

Size = int | tuple[int, int]  # one side, or height and width


class PreprocessingOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of `Preprocessing`, each of which may be unsaid, with pixel values in the model's terms.

    The model gets `(level - mean) / std`, where levels run from 0 to `range`, in `channels` order.
    """

    preset: str | None = None
    channels: Literal["rgb", "bgr"] | None = None
    range: Literal[1, 255] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    crop: Size | None = None
    resize: Size | None = None  # as in torchvision, a height and width squash the image unless `fit` is said
    fit: Fit | None = None
    fill: tuple[int, int, int] | None = None
    interpolation: str | None = None  # a repository may name any of Pillow's filters
    size_rounding: Rounding | None = None
    offset_rounding: Rounding | None = None
    colours: Colours | None = None

    @classmethod
    def of(cls, preprocessing: Preprocessing) -> Self:
        fields: dict[str, Any] = asdict(preprocessing) | {
            "resize": preprocessing.resize_size,
            "crop": preprocessing.crop_size,
        }
        del fields["resize_width"], fields["crop_width"]
        return cls(channels="rgb", range=1, **fields)

    @property
    def said(self) -> dict[str, object]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def says_geometry(self) -> bool:
        return any(name in self.said for name in _GEOMETRY)

    def over(self, defaults: PreprocessingOptions) -> Self:
        """These options, completed by their preset, then by those of `defaults` that still apply."""
        if self.preset and self.preset not in PRESETS:
            raise UsageError(f"there is no preset {self.preset!r}; there are {', '.join(PRESETS)}")
        fit = self.fit or _implied_fit(self.resize, defaults.fit)
        if fit != defaults.fit:
            crop = None if self.resize and fit != "crop" else defaults.crop
            defaults = replace(defaults, fit=fit, resize=None, crop=crop)
        elif self.resize and fit != "crop" and defaults.resize == defaults.crop:
            defaults = replace(defaults, crop=None)
        elif self.crop and defaults.crop and defaults.resize:  # the crop keeps its share of the image
            sides = zip(pair(self.crop), pair(defaults.resize), pair(defaults.crop), strict=True)
            height, width = (side * resize // crop for side, resize, crop in sides)
            defaults = replace(defaults, resize=(height, width))
        preset = PRESETS[self.preset].said if self.preset else {}
        return replace(self, **defaults.said | preset | self.said)

    def resolve(self, crop: Size, *, grey: bool = False) -> Preprocessing:
        """Check the options, and put them as a manifest has them."""
        fit, crop = self.fit or "crop", pair(crop)
        margin = fit == "crop" and min(crop) >= _SMALLEST_PHOTO_CROP
        resize = pair(self.resize or ((crop[0] * 256 // 224, crop[1] * 256 // 224) if margin else crop))
        if not all(1 <= inner <= outer <= LARGEST_SIDE for inner, outer in zip(crop, resize, strict=True)):
            raise UsageError(
                f"--resize must lie between the crop, {spelt(crop)}, and {LARGEST_SIDE}; "
                f"it is {spelt(resize)}"
            )
        if self.interpolation not in (None, *get_args(Interpolation)):
            raise UsageError(
                f"the model resizes with the {self.interpolation} filter, which cnnreg lacks: to accept "
                "another, give --interpolation bicubic, and check it with `cnnreg evaluate`"
            )
        if self.fill and any(self.fill) and fit != "pad":
            raise UsageError("--fill is the colour of padding: give --fit pad too, or leave it out")
        mean, std = self._in_rgb_of_one(1 if grey else 3)
        rest = {name: value for name, value in self.said.items() if name in Preprocessing.__struct_fields__}
        sizes = {"resize": resize[0], "crop": crop[0]}
        widths = {f"{name}_width": w for name, (h, w) in {"resize": resize, "crop": crop}.items() if w != h}
        return msgspec.convert(rest | sizes | widths | {"mean": mean, "std": std}, Preprocessing)

    def _in_rgb_of_one(self, depth: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and std by RGB channel, of levels from 0 to 1."""
        mean, std, white = self.mean or (), self.std or (), self.range or 1
        if {len(mean), len(std)} - {1, depth} or not all(map(math.isfinite, mean + std)) or min(std) <= 0:
            count = "one number" if depth == 1 else "one number or three"
            raise UsageError(f"--mean and --std each take {count} for this model, and --std must be above 0")
        if max(*mean, *std) > white or (white == 255 and (0 < max(mean) < 1 or min(std) < 1)):
            raise UsageError(
                f"--mean and --std don't suit levels from 0 to {white}: check --range, and that --std divides"
            )

        def convert(values: tuple[float, ...]) -> tuple[float, ...]:
            ordered = values[::-1] if self.channels == "bgr" else values
            return tuple(value / white for value in ordered) * (depth // len(values))

        return convert(mean), convert(std)


PRESETS = {
    "torchvision": PreprocessingOptions(
        channels="rgb", range=1, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    ),
    "caffe": PreprocessingOptions(channels="bgr", range=255, mean=(103.939, 116.779, 123.68), std=(1,)),
    "inception": PreprocessingOptions(channels="rgb", range=1, mean=(0.5,), std=(0.5,)),
}


def _implied_fit(resize: Size | None, usual: Fit | None) -> Fit | None:
    """As in torchvision, two sides squash and one is the short side."""
    if isinstance(resize, tuple):
        return "squash"
    return "crop" if resize and usual == "squash" else usual


def pair(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def spelt(size: Size) -> str:
    """Write a size as the options take it."""
    height, width = pair(size)
    return str(height) if height == width else f"{height}x{width}"


def as_options(preprocessing: Preprocessing) -> str:
    """The command-line options that state its sizes and pixel values."""
    mean, std = (
        ",".join(f"{each:.4g}" for each in values) for values in (preprocessing.mean, preprocessing.std)
    )
    height, width = preprocessing.resize_size
    # People copy the line and change --resize, so there is no --fit where the size's form implies it.
    match preprocessing.fit:
        case "squash":
            resize = f"--resize {height}x{width}"
        case "crop" if height == width:
            resize = f"--resize {height}"
        case fit:
            resize = f"--fit {fit} --resize {spelt((height, width))}"
    return (
        f"{resize} --crop {spelt(preprocessing.crop_size)} --interpolation {preprocessing.interpolation} "
        f"--mean {mean} --std {std}"
    )
