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
    unfamiliar: bool | msgspec.UnsetType = msgspec.UNSET  # likewise: unlike the version's training images


class Embedding(msgspec.Struct, eq=False):
    """One image's features, which are what the network's last layer reads, or an error."""

    source: str
    model: str
    tta: str
    views: int = 0
    features: NDArray[np.float32] | None = None  # the mean over the views, not normalised
    error: str | None = None
    untrained: bool | msgspec.UnsetType = msgspec.UNSET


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
    resize_width: int  # `resize` and `crop` are heights
    crop_width: int
    fit: str
    interpolation: str
    colours: str
    activation: str


class LoadedModel(msgspec.Struct, kw_only=True):
    """A version that a device holds for one reference."""

    reference: str  # as callers name it
    model: str
    role: str  # "stable", "canary" or "shadow"
    share: float  # percent of the reference's images
    methods: list[str]  # the protocols and other ways that it is ready for
    memory: int  # bytes of its graphs, which other references may share


class DeviceStatus(msgspec.Struct, kw_only=True):
    device: str  # "cpu" or "cuda:N"
    description: str
    busy: float  # the share of the last few seconds in which it decoded or ran a network
    views_per_second: float  # over the same time
    queued_images: int
    memory: int  # bytes of loaded graphs
    memory_limit: int
    models: list[LoadedModel]


class ClassCount(msgspec.Struct):
    index: int
    label: str
    images: int


class Change(msgspec.Struct):
    """Images that were answered with one class, and to which a shadow gave another."""

    answered: str
    shadow: str
    images: int


class ShadowComparison(msgspec.Struct, kw_only=True):
    against: str  # the version that answered
    disagreements: int  # images with another top class
    changes: list[Change]  # the commonest first
    dropped: int  # images that were due, but for which there was no time or room
    failed: int
    error: str  # of the last failure


class Traffic(msgspec.Struct, kw_only=True):
    """What one version, in one role, has made of the images that it classified."""

    model: str
    role: str
    images: int
    classes: list[ClassCount]  # by top class, the commonest first, and those never given last
    confidence: float  # the mean of the top probability
    confidence_histogram: list[int]  # images in each tenth of its range
    unfamiliar: int | None = None  # images; none if the version can't tell
    shadow: ShadowComparison | None = None


class Status(msgspec.Struct, kw_only=True):
    """What a server is doing. Counts are of all its processes, each since it started."""

    devices: list[DeviceStatus]
    restarting_devices: int
    frontends: int
    traffic: list[Traffic]
