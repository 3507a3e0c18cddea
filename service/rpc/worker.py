"""The process that owns one device. Front ends call functions on it through a link."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from cnnreg.errors import CnnregError, OverloadedError, UnavailableError
from cnnreg.registry import Version
from cnnreg.registry.references import members
from cnnreg.service.inference import protocols
from cnnreg.service.inference.backend import DeviceFaultError
from cnnreg.service.inference.classifier import check_ensemble, check_member_count
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine, Files, Task
from cnnreg.service.inference.programs import Model, warm_up
from cnnreg.service.rpc import metrics
from cnnreg.service.rpc.admission import Admission
from cnnreg.service.rpc.link import Listener
from cnnreg.service.rpc.pool import LoadedT, ModelPool, Served, Use
from cnnreg.service.rpc.settings import Settings

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# How many images to probe before letting other calls run.
_PROBES_AT_ONCE = 16
_FAULT_GRACE_SECONDS = 0.2


@dataclass(frozen=True)
class Classifying:
    tta: str | None = None
    scales: tuple[int, ...] = ()
    all_probabilities: bool = False

    def load(self, engine: Engine, version: Version, files: Files) -> Model:
        tta = self.tta or protocols.default_name([version.manifest], all_probabilities=self.all_probabilities)
        model = Model(engine, version, files, tta, self.scales)
        warm_up(engine, model)
        return model


class Worker:
    def __init__(self, settings: Settings, device: str, stop: asyncio.Event) -> None:
        backend = open_backend(device, max(1, settings.cores // len(settings.devices)))
        self.engine = Engine(backend, metrics.EngineMetrics())
        self.pool = ModelPool(settings.registry, self.engine, settings.memory_budget, settings.references)
        self.admission = Admission(views=64 * backend.window, pixels=16 * backend.pixel_budget)
        self.faulted, self._stop = False, stop
        self._loading: dict[tuple[str, Use[Any]], asyncio.Future[Served[Any]]] = {}

    async def served(self, reference: str, use: Use[LoadedT]) -> Served[LoadedT]:
        """One model, loaded in another thread if need be. Its callers share that thread."""
        if served := self.pool.cached(reference, use):
            return served
        key = (reference, use)
        if key not in self._loading:
            self._loading[key] = asyncio.ensure_future(asyncio.to_thread(self.pool.get, reference, use))
            self._loading[key].add_done_callback(lambda _: self._loading.pop(key))
        try:
            return await asyncio.shield(self._loading[key])
        except DeviceFaultError as error:
            self._give_up(error)
            raise

    async def ensemble(self, reference: str, use: Classifying) -> list[Served[Model]]:
        """Each member of `a+b`; a plain reference has one."""
        names = members(reference)
        check_member_count(len(names))
        if len(names) > 1:
            use = Classifying(use.tta or protocols.FOR_ENSEMBLES, use.scales)
        served = [await self.served(name, use) for name in names]
        check_ensemble([each.route.stable for each in served])
        return served

    async def run(
        self, jobs: Iterable[tuple[str, Callable[[], Task[Result]]]], seconds_left: float | None
    ) -> list[Result | CnnregError]:
        """Admit one call's images and await them. A job is a model's name and what makes its task."""
        models, started = [], list[Task[Result] | CnnregError]()
        for model, make_task in jobs:
            models.append(model)
            try:
                started.append(make_task())
            except CnnregError as error:
                started.append(error)
            if len(started) % _PROBES_AT_ONCE == 0:
                await asyncio.sleep(0)
        await self._finish([task for task in started if isinstance(task, Task)], seconds_left)
        outcomes = [each if isinstance(each, CnnregError) else self._outcome(each.future) for each in started]
        for model, outcome in zip(models, outcomes, strict=True):
            if isinstance(outcome, CnnregError):
                metrics.IMAGE_ERRORS.labels(model, type(outcome).__name__).inc()
            else:
                metrics.IMAGES.labels(model).inc()
        return outcomes

    async def _finish(self, tasks: Sequence[Task[Any]], seconds_left: float | None) -> None:
        if not tasks:
            return
        loop, all_done, left = asyncio.get_running_loop(), asyncio.Event(), len(tasks)

        def count(views: int, future: Future[Any]) -> None:
            nonlocal left
            if not future.cancelled():
                self.admission.finished(views)
            left -= 1
            if not left:
                all_done.set()

        views, pixels = sum(len(task.runs) for task in tasks), sum(task.pixels for task in tasks)
        with self.admission.admit(views, pixels, seconds_left):
            for task in tasks:
                task.future.add_done_callback(
                    partial(loop.call_soon_threadsafe, partial(count, len(task.runs)))
                )
            self.engine.submit(tasks)
            try:
                await all_done.wait()
            except asyncio.CancelledError:
                for task in tasks:
                    task.future.cancel()
                raise

    def _outcome(self, future: Future[Result]) -> Result | CnnregError:
        """Trouble with the device is no fault of one image: it fails the call, which can be retried."""
        error = future.exception()
        if isinstance(error, DeviceFaultError):
            self._give_up(error)
        if isinstance(error, UnavailableError | OverloadedError):
            raise error
        return error if isinstance(error, CnnregError) else future.result()

    def _give_up(self, error: DeviceFaultError) -> None:
        log.error("restarting after a device fault", extra={"error": str(error)})
        self.faulted = True
        self._stop.set()


def _wake_without_preempting() -> None:
    """So the event loop takes a batch's answers together, and doesn't break into the network for each."""
    with suppress(AttributeError, OSError):  # not Linux, or a sandbox
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


async def work(
    settings: Settings, device: str, socket: Path, *, stop: asyncio.Event, ready: Callable[[str], None]
) -> None:
    if device == "cpu":
        _wake_without_preempting()
    worker = Worker(settings, device, stop)
    for reference in settings.references:
        try:
            await worker.served(reference, Classifying())
        except CnnregError as error:
            if not settings.restarted:
                raise
            log.error("can't load; serving the others", extra={"reference": reference, "error": str(error)})
    listener = Listener(worker)
    server = await listener.listen(socket)
    ready(worker.engine.backend.description)
    await stop.wait()
    server.close()
    if listener.calls:
        await asyncio.wait(listener.calls.values(), timeout=_FAULT_GRACE_SECONDS if worker.faulted else None)
