"""The way from any protocol's front end to the workers. It checks a request and picks a worker for it."""

import asyncio
import math
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from cnnreg.errors import CnnregError, OverloadedError, UnavailableError
from cnnreg.limits import MAX_REQUEST_BYTES, check_image_count
from cnnreg.records import ModelDescription, ModelSummary, Status
from cnnreg.registry import Summary
from cnnreg.service.inference import protocols
from cnnreg.service.inference.batches import Input, Pixels, Tensor
from cnnreg.service.requests.admission import FULL, Admission
from cnnreg.service.requests.dispatch import Dispatcher
from cnnreg.service.requests.ensemble import Ensemble, one_model
from cnnreg.service.requests.link import AsyncLink
from cnnreg.service.requests.local import checked
from cnnreg.service.requests.messages import (
    GetStatus,
    ListVersions,
    Load,
    Ready,
    Request,
    Resolve,
    WorkerStatus,
)
from cnnreg.service.requests.operations import AnyOperation, ModelInfo, Operation
from cnnreg.service.requests.traffic import summarise

MAX_QUEUED_BYTES = 8 * MAX_REQUEST_BYTES
# After this long, a call's remaining headers are read on a thread, so that other calls go on.
_INLINE_SECONDS = 0.002


class Gateway:
    """One of `frontends` that share the workers."""

    def __init__(self, frontends: int = 1) -> None:
        self.draining = False  # it still answers, but asks for no more calls
        self.requests = self.bytes = 0  # under way
        self._frontends = frontends
        self._workers: dict[socket.socket, Dispatcher] = {}  # by rendezvous
        self._rendezvous: list[socket.socket] = []

    @property
    def ready(self) -> bool:
        return bool(self._workers) and not self.draining

    async def keep_linked(self, rendezvous: socket.socket, changed: Callable[[], Awaitable[None]]) -> None:
        """Stay connected to the worker behind `rendezvous`, and to each one that replaces it."""
        self._rendezvous.append(rendezvous)
        while True:
            link, (capacity,) = await AsyncLink.connect(rendezvous)
            admission = Admission(capacity.queue // self._frontends, 16 * capacity.pixels // self._frontends)
            parallel = math.ceil(capacity.parallel / self._frontends)
            self._workers[rendezvous] = Dispatcher(link, admission, parallel)
            await changed()
            await link.lost.wait()
            del self._workers[rendezvous]
            await changed()

    def unlink(self, rendezvous: socket.socket) -> None:
        """Give up on a worker, and fail its calls."""
        if worker := self._workers.get(rendezvous):
            worker.link.abort()

    def check_room(self, seconds_left: float | None) -> None:
        """Raise if even the smallest call would be refused, which spares reading it."""
        self._least_busy().admission.check(1, 1, seconds_left)

    async def run[Outcome](
        self,
        reference: str,
        operation: Operation[Any, Outcome],
        images: Sequence[bytes | Pixels | Tensor],
        seconds_left: float | None,
    ) -> list[tuple[ModelInfo, Outcome | CnnregError]]:
        """For each file, crop or tensor, the models that it was routed to, and their outcome or its error."""
        check_image_count(len(images))
        worker, size = self._least_busy(), sum(map(_size, images))
        if self.bytes + size > MAX_QUEUED_BYTES:
            raise OverloadedError(FULL.format("too many bytes are queued"))
        self.bytes, self.requests = self.bytes + size, self.requests + 1
        try:
            headers, deadline = list[Input | CnnregError](), time.monotonic() + _INLINE_SECONDS
            for image in images:
                if time.monotonic() > deadline:
                    headers += await asyncio.to_thread(list, map(_checked, images[len(headers) :]))
                    break
                headers.append(_checked(image))
            return await worker.run(reference, operation, images, headers, seconds_left)
        finally:
            self.bytes, self.requests = self.bytes - size, self.requests - 1

    async def load(self, reference: str, operation: AnyOperation) -> Ensemble:
        ready: Ready = await self._ask(Load(reference, operation))
        return ready.ensemble

    async def resolve(self, reference: str) -> Ensemble:
        ensemble: Ensemble = await self._ask(Resolve(reference))
        return ensemble

    async def versions(self) -> list[Summary]:
        """List the versions that callers can reach."""
        summaries: list[Summary] = await self._ask(ListVersions())
        return summaries

    async def models(self) -> list[ModelSummary]:
        return [
            ModelSummary(str(each), each.network, each.alias_labels, not each.trained)
            for each in await self.versions()
        ]

    async def describe(self, reference: str) -> ModelDescription:
        (version,) = (await self.resolve(one_model(reference, "be described"))).versions
        manifest, steps = version.manifest, version.manifest.preprocessing
        return ModelDescription(
            model=str(version),
            network=manifest.network,
            labels=list(manifest.labels),
            protocols=protocols.suitable(manifest),
            default_protocol=manifest.default_protocol,
            resize=steps.resize,
            resize_width=steps.resize_size[1],
            crop=steps.crop,
            crop_width=steps.crop_size[1],
            fit=steps.fit,
            interpolation=steps.interpolation,
            colours=steps.colours,
            activation=manifest.activation,
            scales=list(manifest.scales),
            origin=manifest.origin.kind,
            licence=manifest.origin.licence or "",
            untrained=not manifest.trained,
        )

    async def status(self) -> Status:
        """Ask every worker for its status. That covers the whole server, as all front ends share them."""

        async def ask(worker: Dispatcher) -> WorkerStatus | None:
            with suppress(UnavailableError):
                reply: WorkerStatus = await self._ask(GetStatus(), worker)
                return reply
            return None

        workers = filter(None, map(self._workers.get, self._rendezvous))
        replies = list(filter(None, await asyncio.gather(*map(ask, workers))))
        return Status(
            devices=[each.device for each in replies],
            restarting_devices=len(self._rendezvous) - len(replies),
            frontends=self._frontends,
            traffic=summarise(each.traffic for each in replies),
        )

    async def _ask(self, request: Request, worker: Dispatcher | None = None) -> Any:
        worker, self.requests = worker or self._least_busy(), self.requests + 1
        try:
            return await worker.ask(request)
        finally:
            self.requests -= 1

    def _least_busy(self) -> Dispatcher:
        if not self._workers:
            raise UnavailableError("the server is restarting; try again")
        return min(self._workers.values(), key=lambda worker: worker.admission.calls)


def _checked(image: bytes | Pixels | Tensor) -> Input | CnnregError:
    return checked(image) if isinstance(image, bytes) else image


def _size(image: Any) -> int:
    return (
        len(image)
        if isinstance(image, bytes)
        else int((image.values if isinstance(image, Tensor) else image).nbytes)
    )
