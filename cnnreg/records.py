"""Answers, as the Python API returns them and as `--json` prints them."""

import msgspec
import numpy as np
from numpy.typing import NDArray


class Prediction(msgspec.Struct, frozen=True, gc=False):
    index: int
    label: str
    probability: float


class Record(msgspec.Struct):
    """The answer for one image: its best classes, or an error."""

    source: str
    model: str  # exact, such as "resnet50:1"
    tta: str
    views: int = 0
    top: list[Prediction] = []
    error: str | None = None
    untrained: bool | msgspec.UnsetType = msgspec.UNSET  # present only when true


class Box(msgspec.Struct, frozen=True, gc=False):
    index: int
    label: str
    probability: float
    box: tuple[float, ...]  # x0, y0, x1, y1, in pixels of the upright image


class BoxRecord(msgspec.Struct):
    """Where the objects in one image are, or an error."""

    source: str
    model: str
    tta: str  # "class-map", "regressor" or "detector"
    views: int = 0
    boxes: list[Box] = []
    error: str | None = None
    untrained: bool | msgspec.UnsetType = msgspec.UNSET


class ScoreMap(msgspec.Struct, kw_only=True):
    """Scores at every position. Cell i is centred on pixel `centre + i * stride` of the image as seen."""

    model: str
    image_height: int
    image_width: int
    stride: int
    centre: float
    classes: list[int]
    logits: NDArray[np.float32]  # [classes, rows, columns]
    untrained: bool


class ModelSummary(msgspec.Struct):
    model: str
    network: str
    aliases: list[str]
    untrained: bool


class ModelDescription(msgspec.Struct, kw_only=True):
    model: str
    network: str
    labels: list[str]
    protocols: list[str]
    default_protocol: str
    resize: int
    crop: int
    scales: list[int]
    origin: str
    licence: str
    untrained: bool
