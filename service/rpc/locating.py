"""The worker's half of `Locate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from cnnreg.images import probe
from cnnreg.records import BoxRecord
from cnnreg.registry import Version
from cnnreg.service.inference.engine import Engine, Files, Task
from cnnreg.service.locating.locator import BoxModel, Located, Selection, one_model
from cnnreg.service.rpc.worker import Worker


@dataclass(frozen=True)
class Locating:
    scales: tuple[int, ...]

    def load(self, engine: Engine, version: Version, files: Files) -> BoxModel:
        model = BoxModel(engine, version, files, self.scales)
        warm_up = model.task(np.full((1, 1, 3), 128, np.uint8), Selection())
        engine.submit([warm_up])
        warm_up.future.result()
        return model


async def locate(
    worker: Worker,
    reference: str,
    scales: tuple[int, ...],
    images: Sequence[bytes],
    selection: Selection,
    seconds_left: float | None,
) -> list[BoxRecord]:
    def start(image: bytes, model: BoxModel) -> Task[Located]:
        return model.task(probe(image), selection)

    served = await worker.served(one_model(reference), Locating(scales))
    routed = [served.pick(image) for image in images]
    jobs = [(model.name, partial(start, image, model)) for image, model in zip(images, routed, strict=True)]
    outcomes = await worker.run(jobs, seconds_left)
    return [model.record("", outcome) for model, outcome in zip(routed, outcomes, strict=True)]
