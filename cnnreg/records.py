"""Answers, as the Python API returns them and as `--json` prints them."""

import msgspec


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
