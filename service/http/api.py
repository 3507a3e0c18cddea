"""cnnreg's own calls, under /v1, and the probes."""

import asyncio
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict

from cnnreg.errors import CnnregError, DeadlineError, UnavailableError, UsageError
from cnnreg.records import BoxRecord, Embedding, ModelDescription, ModelSummary, Record
from cnnreg.service.http.endpoints import Call, Endpoint
from cnnreg.service.http.uploads import Images, images_in
from cnnreg.service.locating.model import Selection
from cnnreg.service.requests.operations import (
    DEFAULT_TOP,
    Classify,
    Embed,
    Locate,
    MapScores,
    ModelInfo,
    Operation,
)
from cnnreg.service.requests.scales import parse_scales

Protocol = Annotated[str, Meta(description="The test-time protocol, such as ten-crop.")]
Scales = Annotated[str, Meta(description="Short sides in pixels, such as 224,256,384.")]
Top = Annotated[int, Meta(ge=1, lt=2**31, description="How many classes to report.")]
Seconds = Annotated[float, Meta(gt=0, le=86400, description="Seconds after which to give up.")]


class ImageQuery(Struct, frozen=True):
    timeout: Seconds | None = None


class ClassifyQuery(ImageQuery, frozen=True):
    tta: Protocol | None = None
    top: Top = DEFAULT_TOP
    scales: Scales = ""


class EmbedQuery(ImageQuery, frozen=True):
    tta: Protocol | None = None
    scales: Scales = ""


class LocateQuery(ImageQuery, frozen=True):
    top: Top | None = None
    threshold: Annotated[float, Meta(description="The least probability of a box.")] | None = None
    scales: Scales = ""


class MapQuery(ImageQuery, frozen=True):
    scale: Annotated[int, Meta(description="The short side to resize to, in pixels.")] | None = None
    top: Annotated[int, Meta(ge=0, lt=2**31, description="How many classes to map; 0 for all.")] = DEFAULT_TOP


class MapRecord(Struct, kw_only=True):
    """Scores at every position. Cell i is centred on pixel `centre + i * stride` of the image as seen."""

    source: str
    model: str
    image_height: int
    image_width: int
    stride: int
    centre: float
    classes: list[int]
    labels: list[str]
    logits: Annotated[list[list[list[float]]], Meta(description="By class, row and column.")]
    untrained: bool


class ResultList[Result](Struct):
    """One result for each image, in the order in which they were sent."""

    results: list[Result]


class Models(Struct):
    models: list[ModelSummary]


class Health(Struct):
    status: str


async def classify(call: Call) -> ResultList[Record]:
    """Give each image's best classes. A bad image has its reason in `error`, and the others are answered."""
    operation = Classify(call.query.tta, parse_scales(call.query.scales), call.query.top)
    return ResultList([Classify.record(*each) for each in await _run(call, operation, await _images(call))])


async def embed(call: Call) -> ResultList[Embedding]:
    """Give each image's features, for similarity search or a classifier of your own."""
    operation = Embed(call.query.tta, parse_scales(call.query.scales))
    return ResultList([Embed.record(*each) for each in await _run(call, operation, await _images(call))])


async def locate(call: Call) -> ResultList[BoxRecord]:
    """Find boxes around each image's objects."""
    selection = Selection(call.query.top, call.query.threshold).checked()
    operation = Locate(parse_scales(call.query.scales), selection)
    return ResultList([Locate.record(*each) for each in await _run(call, operation, await _images(call))])


async def score_map(call: Call) -> ResultList[MapRecord]:
    """Score classes at every position of one image."""
    if len((images := await _images(call)).files) != 1:
        raise UsageError(f"a score map takes one image, not {len(images.files)}")
    ((source, model, outcome),) = await _run(call, MapScores(call.query.scale, call.query.top), images)
    if isinstance(outcome, CnnregError):
        raise outcome
    fields: dict[str, Any] = asdict(outcome) | {"logits": outcome.logits.tolist()}
    return ResultList(
        [MapRecord(source=source, labels=[model.labels[at] for at in outcome.classes], **fields)]
    )


async def list_models(call: Call) -> Models:
    """List the versions that this server answers for."""
    return Models(await call.gateway.models())


async def describe_model(call: Call) -> ModelDescription:
    """Give a version's labels, protocols and input size."""
    return await call.gateway.describe(call.path["reference"])


async def live(_: Call) -> Health:
    """Succeed while the process answers, even if it is loading models or draining."""
    return Health("live")


async def ready(call: Call) -> Health:
    """Succeed while the server wants calls."""
    if not call.gateway.ready:
        raise UnavailableError(
            "the server is stopping" if call.gateway.draining else "the server is starting"
        )
    return Health("ready")


async def _images(call: Call) -> Images:
    return await images_in(await call.body(), call.headers.get(b"content-type", b""))


async def _run[Outcome](
    call: Call, operation: Operation[Any, Outcome], images: Images
) -> Iterator[tuple[str, ModelInfo, Outcome | CnnregError]]:
    """Each image's name, the models that it went to, and their outcome."""
    running = call.gateway.run(call.path["reference"], operation, images.files, seconds := call.query.timeout)
    try:
        answers = await (asyncio.wait_for(running, seconds) if seconds else running)
    except TimeoutError:
        raise DeadlineError(f"there was no answer within the timeout of {seconds:g} seconds") from None
    return ((name, *answer) for name, answer in zip(images.names, answers, strict=True))


_MODEL = "/v1/models/{reference}"
ENDPOINTS = (
    Endpoint("POST", f"{_MODEL}/classify", "Classify", classify, ResultList[Record], ClassifyQuery, Images),
    Endpoint("POST", f"{_MODEL}/embed", "Embed", embed, ResultList[Embedding], EmbedQuery, Images),
    Endpoint("POST", f"{_MODEL}/locate", "Locate", locate, ResultList[BoxRecord], LocateQuery, Images),
    Endpoint("POST", f"{_MODEL}/score-map", "ScoreMap", score_map, ResultList[MapRecord], MapQuery, Images),
    Endpoint("GET", _MODEL, "DescribeModel", describe_model, ModelDescription),
    Endpoint("GET", "/v1/models", "ListModels", list_models, Models),
    Endpoint("GET", "/health/live", "ServerLive", live, Health, access="probe"),
    Endpoint("GET", "/health/ready", "ServerReady", ready, Health, access="probe"),
)
