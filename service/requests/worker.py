"""Answering front ends' requests, in the process that owns a device."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from cnnreg.records import DeviceStatus
from cnnreg.registry import Route, Version
from cnnreg.service.inference.backend import DeviceFaultError
from cnnreg.service.inference.batches import ImageBatch, Results
from cnnreg.service.inference.budget import Caller
from cnnreg.service.inference.engine import Engine
from cnnreg.service.requests.ensemble import Ensemble, member_references, routing_key
from cnnreg.service.requests.messages import (
    GetStatus,
    ListVersions,
    Load,
    Ready,
    Request,
    Resolve,
    Run,
    StaleError,
    WorkerStatus,
)
from cnnreg.service.requests.metrics import Utilization
from cnnreg.service.requests.operations import AnyOperation, Classify, ModelInfo
from cnnreg.service.requests.pool import ModelPool, Served
from cnnreg.service.requests.responder import Responder
from cnnreg.service.requests.shadows import Shadows
from cnnreg.service.requests.traffic import TrafficLog


class Worker:
    """Whatever needs the registry or a load gets a thread, which callers who ask for the same thing share."""

    def __init__(
        self,
        device: str,
        engine: Engine,
        utilization: Utilization,
        pool: ModelPool,
        on_fault: Callable[[DeviceFaultError], None],
    ) -> None:
        self._device, self._engine, self._utilization = device, engine, utilization
        self._pool, self._on_fault = pool, on_fault
        self.traffic = TrafficLog()
        # A shadow yields to calls, but under a container's quota it would still use up their CPU time.
        self._shadows = Shadows(pool.registry, self.traffic, must_wait=lambda: device == "cpu" and self.busy)
        self._responders: set[Responder] = set()
        self._started: dict[object, Future[object]] = {}
        self._lock = threading.Lock()

    @property
    def busy(self) -> bool:
        return any(responder.unanswered for responder in self._responders.copy())

    def serve(self, sock: socket.socket) -> None:
        """One front end, until it goes."""
        self._responders.add(responder := Responder(self._engine, self._on_fault))
        with sock:
            for number, request in responder.requests(sock):
                with responder.replying_with_errors(number):
                    self._handle(responder, number, request)
        self._responders.remove(responder)

    def _handle(self, responder: Responder, number: int, request: Request) -> None:
        def later[Value](key: object, work: Callable[[], Value], then: Callable[[Value], None]) -> None:
            def finish(future: Future[Value]) -> None:
                with responder.replying_with_errors(number):
                    then(future.result())

            self._in_thread(key, work).add_done_callback(finish)

        reply = partial(responder.reply, number)
        match request:
            case ListVersions():
                later(ListVersions, self._pool.versions, reply)
            case GetStatus():
                later(GetStatus, self._status, reply)
            case Resolve(reference):
                if all(map(self._pool.loaded_route, member_references(reference))):
                    reply(Ensemble.resolve(reference, self._pool.route))
                else:
                    later(reference, partial(Ensemble.resolve, reference, self._pool.route), reply)
            case Load(reference, operation) | Run(_, operation, reference):
                members = operation.members(reference)
                operation = operation.for_loading(len(members))
                then = partial(self._use, responder, number, request)
                if len(served := self._cached(members, operation)) == len(members):
                    then(served)
                elif (
                    isinstance(request, Run) and len(members) == 1
                ):  # members might unload each other for ever
                    raise StaleError  # so that a load never counts as the time of a call
                else:
                    later(
                        (reference, operation), lambda: [self._pool.get(m, operation) for m in members], then
                    )

    def _cached(self, members: list[str], operation: AnyOperation) -> list[Served]:
        return [served for member in members if (served := self._pool.cached(member, operation))]

    def _use(self, responder: Responder, number: int, request: Load | Run, served: list[Served]) -> None:
        if isinstance(request, Load):
            infos = [{at: ModelInfo.of(model) for at, model in each.models.items()} for each in served]
            responder.reply(number, Ready(Ensemble(tuple(each.route for each in served)), infos))
        elif routing_key(each.route for each in served) != request.ensemble:
            raise StaleError
        else:
            models = [each.models[at] for each, at in zip(served, request.numbers, strict=True)]
            operation, on_answers = request.operation, None
            # An ensemble's answers are no one version's.
            if isinstance(operation, Classify) and len(models) == 1 and models[0].labels:
                on_answers = partial(self._answered, served[0].route, models[0].version, operation)
            responder.run(
                number, request, partial(operation.reducer, models), Caller(request.calls), on_answers
            )

    def _answered(
        self, route: Route, version: Version, operation: Classify, images: ImageBatch, results: Results
    ) -> None:
        self.traffic.answered(
            version, "stable" if version.number == route.stable.number else "canary", results.columns
        )
        if route.shadow:
            self._shadows.offer(route, operation, images, results)

    def _status(self) -> WorkerStatus:
        busy, views_per_second = self._utilization.recent()
        device = DeviceStatus(
            device=self._device,
            description=self._engine.backend.description,
            busy=busy,
            views_per_second=views_per_second,
            queued_images=sum(responder.queued_images for responder in self._responders.copy()),
            memory=self._pool.memory,
            memory_limit=self._pool.budget,
            models=self._pool.loaded(),
        )
        visible = {
            source: counts
            for source, counts in self.traffic.snapshot().items()
            if all(map(self._pool.may_show, filter(None, (source.model, source.against))))
        }
        return WorkerStatus(device, visible)

    def _in_thread[Value](self, key: object, work: Callable[[], Value]) -> Future[Value]:
        def run(future: Future[object]) -> None:
            try:
                settle = partial(future.set_result, work())
            except Exception as error:
                settle = partial(future.set_exception, error)
            with self._lock:
                del self._started[key]
            settle()

        with self._lock:
            if key not in self._started:
                self._started[key] = Future()
                threading.Thread(target=run, args=[self._started[key]], name="load", daemon=True).start()
            return self._started[key]  # type: ignore[return-value]
