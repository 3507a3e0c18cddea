"""The worker's half of the `cnnreg.v1` calls."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cnnreg.errors import CnnregError
from cnnreg.images import probe
from cnnreg.records import ModelDescription, ModelSummary, Record, ScoreMap
from cnnreg.registry import Version
from cnnreg.registry.references import Reference
from cnnreg.service.inference import protocols
from cnnreg.service.inference.classifier import Outcome, make_record, name_of
from cnnreg.service.inference.engine import Engine, Files, Task
from cnnreg.service.inference.programs import Mapper, Model, Scores, classification, mapping
from cnnreg.service.rpc.worker import Classifying, Worker


@dataclass(frozen=True)
class Mapping:
    def load(self, engine: Engine, version: Version, files: Files) -> Mapper:
        return Mapper(engine, version, files)


async def score(
    worker: Worker, reference: str, use: Classifying, images: Sequence[bytes], seconds_left: float | None
) -> list[tuple[list[Model], Outcome]]:
    """For each image, the models that it was routed to and their verdict."""

    def start(image: bytes, models: list[Model]) -> Task[Scores]:
        return classification(probe(image), models)

    ensemble = await worker.ensemble(reference, use)
    routed = [[member.pick(image) for member in ensemble] for image in images]
    jobs = [
        (name_of(models), partial(start, image, models)) for image, models in zip(images, routed, strict=True)
    ]
    return list(zip(routed, await worker.run(jobs, seconds_left), strict=True))


async def classify(
    worker: Worker,
    reference: str,
    use: Classifying,
    images: Sequence[bytes],
    top: int,
    seconds_left: float | None,
) -> list[Record]:
    scored = await score(worker, reference, use, images, seconds_left)
    return [make_record("", models, outcome, top) for models, outcome in scored]


async def score_map(
    worker: Worker, reference: str, image: bytes, scale: int | None, top: int, seconds_left: float | None
) -> ScoreMap:
    mapper = (await worker.served(str(Reference.parse(reference)), Mapping())).pick(image)
    version = mapper.version
    (maps,) = await worker.run([(str(version), lambda: mapping(probe(image), mapper, scale))], seconds_left)
    if isinstance(maps, CnnregError):
        raise maps
    (logits,), grid = maps.outputs, version.manifest.score_grid
    assert grid is not None
    grid = version.manifest.aligned(grid)
    classes = np.argsort(-logits.mean(axis=(1, 2)), kind="stable")[:top] if top else np.arange(len(logits))
    return ScoreMap(
        model=str(version),
        image_height=maps.size.height,
        image_width=maps.size.width,
        stride=grid.stride,
        centre=grid.centre,
        classes=classes.tolist(),
        logits=logits[classes],
        untrained=not version.manifest.trained,
    )


async def list_models(worker: Worker) -> list[ModelSummary]:
    summaries = await asyncio.to_thread(worker.pool.versions)
    return [ModelSummary(str(each), each.network, list(each.aliases), not each.trained) for each in summaries]


async def resolve(worker: Worker, reference: str) -> Version:
    route = await asyncio.to_thread(worker.pool.route, str(Reference.parse(reference)))
    return route.stable


async def describe(worker: Worker, reference: str) -> ModelDescription:
    version = await resolve(worker, reference)
    manifest = version.manifest
    return ModelDescription(
        model=str(version),
        network=manifest.network,
        labels=list(manifest.labels),
        protocols=protocols.suitable(manifest),
        default_protocol=manifest.default_protocol,
        resize=manifest.preprocessing.resize,
        crop=manifest.preprocessing.crop,
        scales=list(manifest.scales),
        origin=manifest.origin.kind,
        licence=manifest.origin.licence or "",
        untrained=not manifest.trained,
    )
