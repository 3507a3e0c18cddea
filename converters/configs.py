"""What timm's and Transformers' JSON files say about a model. Neither library is needed to read them."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from PIL.Image import Resampling

from cnnreg.converters.labels import class_names
from cnnreg.converters.preprocessing import PreprocessingOptions, Size, pair
from cnnreg.errors import InputError
from cnnreg.registry.manifest import Activation

CONFIG = "config.json"
# An image processor's settings lie within those of a processor that also takes text, or in their own file.
_JOINT_CONFIG, _IMAGE_CONFIG = "processor_config.json", "preprocessor_config.json"
CONFIG_FILES = (CONFIG, _JOINT_CONFIG, _IMAGE_CONFIG)

Settings = Mapping[str, Any]

_TIMM_FITS = {"center": "crop", "squash": "squash", "border": "pad"}
_CONVNEXT_SQUASHES_FROM = 384  # pixels


class Config(NamedTuple):
    """A model's config.json."""

    path: Path
    framework: Literal["timm", "transformers"]
    architecture: str
    settings: Settings

    @property
    def activation(self) -> Activation:
        return "sigmoid" if self.settings.get("problem_type") == "multi_label_classification" else "softmax"

    def labels(self) -> tuple[str, ...] | None:
        """The classes that it names. A lone output scores one class against its absence."""
        with _reading(self.path):
            timm = {**self.settings.get("pretrained_cfg", {}), **self.settings}
            if not (names := timm.get("label_names") or timm.get("labels") or self.settings.get("id2label")):
                return None
            if isinstance(names, dict):
                names = [names[str(number)] for number in range(len(names))]
            return class_names([f"not {names[0]}", *names] if len(names) == 1 else list(map(str, names)))

    def preprocessing(self) -> PreprocessingOptions | None:
        """Read the preprocessing as far as the files state it, without the framework's defaults."""
        if self.framework == "timm":
            return timm_preprocessing(self.settings.get("pretrained_cfg", self.settings), self.path)
        if (path := self.processor_path()) is None:
            return None
        settings = _read_json(path)
        return transformers_preprocessing(
            settings["image_processor"] if path.name == _JOINT_CONFIG else settings, path
        )

    def processor_path(self) -> Path | None:
        """The file that Transformers takes the image processor's settings from, if there is one."""
        joint, own = map(self.path.with_name, (_JOINT_CONFIG, _IMAGE_CONFIG))
        if joint.is_file() and "image_processor" in _read_json(joint):
            return joint
        return own if own.is_file() else None


def read_config(folder: Path) -> Config | None:
    """The folder's config.json, if it has one that timm or Transformers wrote."""
    path = folder / CONFIG
    settings = _read_json(path) if path.is_file() else {}
    match settings:
        case {"architecture": str(name)} if settings.keys() & {"pretrained_cfg", "input_size"}:
            return Config(path, "timm", name, settings)
        case {"model_type": str(name)}:
            return Config(path, "transformers", name, settings)
    return None


def timm_preprocessing(settings: Settings, source: Path) -> PreprocessingOptions:
    """Read a `pretrained_cfg`, as timm's evaluation transform does."""
    with _reading(source):
        channels, *crop = settings["input_size"]
        fit = _TIMM_FITS[settings.get("crop_mode") or "center"]
        mean, std = (settings[key][:channels] for key in ("mean", "std"))
        stated = {
            "crop": crop,
            "resize": [math.floor(side / (settings.get("crop_pct") or 0.875)) for side in crop],
            "fit": fit,
            "fill": [round(255 * level) for level in (3 * mean)[:3]] if fit == "pad" else None,
            "interpolation": settings.get("interpolation") or "bicubic",
            "size_rounding": "nearest" if fit == "pad" or crop[0] != crop[1] else "down",
        }
        return _options(stated, mean, std)


def transformers_preprocessing(settings: Settings, source: Path) -> PreprocessingOptions:
    """Read an image processor's settings, as its PIL back end applies them."""
    with _reading(source):
        # MobileViT's processor, the one that flips channels, never normalises, whatever its settings say.
        normalizes = settings.get("do_normalize", True) and "do_flip_channel_order" not in settings
        mean, std = (
            settings[key] if normalizes and settings.get(key) else usual
            for key, usual in (("image_mean", 0), ("image_std", 1))
        )
        mean, std = ([each] if isinstance(each, int | float) else each for each in (mean, std))
        white = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
        # EfficientNet's processor can shift its levels down by one, and divide by the std twice.
        mean = [(level + bool(settings.get("rescale_offset"))) / white for level in mean]
        std = [level ** (2 if settings.get("include_top") else 1) / white for level in std]
        resize, crop = _transformers_sizes(settings)
        stated = {
            "channels": "bgr" if settings.get("do_flip_channel_order") else "rgb",
            "crop": pair(crop),
            "resize": pair(resize),
            "fit": "crop" if isinstance(resize, int) else "squash",
            "interpolation": Resampling(settings.get("resample", Resampling.BILINEAR)).name.lower(),
            "offset_rounding": "down",
        }
        return _options(stated, mean, std)


def _transformers_sizes(settings: Settings) -> tuple[Size, Size]:
    """The resize and the crop. A resize of one number is the short side."""
    size = _size(settings["size"])
    crop = _size(settings["crop_size"]) if settings.get("do_center_crop") else None
    if share := settings.get("crop_pct"):  # ConvNeXt's processor, which ResNets use too, and PoolFormer's
        side = pair(size)[0]
        return (
            (int(side / share), crop or side)
            if crop or side < _CONVNEXT_SQUASHES_FROM
            else (pair(size), size)
        )
    if isinstance(size, int) and settings.get("image_processor_type", "").startswith("Levit"):
        return size * 256 // 224, crop or size
    return (size, crop) if crop else (pair(size), size)


def _size(stated: int | Settings) -> Size:
    if isinstance(stated, int):
        return stated
    return stated.get("shortest_edge") or (stated["height"], stated["width"])


def _options(stated: Settings, mean: list[float], std: list[float]) -> PreprocessingOptions:
    levels = {"channels": "rgb", "range": 1, "mean": mean, "std": std}
    return msgspec.convert(levels | dict(stated), PreprocessingOptions)


def _read_json(path: Path) -> Any:
    with _reading(path):
        return json.loads(path.read_text("utf-8-sig"))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as missing:
        raise InputError(f"{path} can't be used: it has no valid {missing}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{path} can't be used: {error}") from None
