"""A front end's calls to one worker: routed to versions, admitted, and sent together when they are many."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

from cnnreg.errors import CnnregError, OverloadedError, UnavailableError
from cnnreg.service.inference.batches import (
    ImageBatch,
    Input,
    Pixels,
    Results,
    Tensor,
    content_of,
    decoded_pixels,
)
from cnnreg.service.requests import metrics
from cnnreg.service.requests.admission import Admission
from cnnreg.service.requests.grouping import Grouper
from cnnreg.service.requests.link import AsyncLink
from cnnreg.service.requests.messages import Load, Ready, Request, Run, StaleError
from cnnreg.service.requests.operations import AnyOperation, ModelInfo, Operation

_KNOWN_REQUESTS = 256


class _Call:
    def __init__(self, outcomes: list[Any], left: int, weight: int) -> None:
        self.weight = weight  # how many images each of its own stands for
        self.outcomes, self.left, self.finished = outcomes, left, asyncio.Future[None]()
        self.sent: list[tuple[int, int]] = []  # for each image, its batch's number and its row

    def settle(self, place: int, outcome: object) -> None:
        self.outcomes[place], self.left = outcome, self.left - 1
        if not self.left and not self.finished.done():
            self.finished.set_result(None)

    def fail(self, error: CnnregError) -> None:
        if not self.finished.done():
            self.finished.set_exception(type(error)(*error.args))  # each caller adds its own traceback


_Entry = tuple[_Call, int, Input]  # an image, with its call and its place there


class _Target:
    """One operation on exact versions."""

    def __init__(self, dispatcher: Dispatcher, request: Load, ready: Ready, numbers: tuple[int, ...]) -> None:
        self._link, self._admission = dispatcher.link, dispatcher.admission
        self._operation = request.operation
        self._address = request.reference, ready.ensemble.key, numbers
        self.info = ModelInfo.join([member[at] for member, at in zip(ready.models, numbers, strict=True)])
        self._answered = metrics.IMAGES.labels(self.info.name)
        self.grouper = Grouper(
            self._send_group, dispatcher.parallel, lambda: self._admission.pace * self.info.views
        )

    def send(self, entries: list[_Entry], *, apart: bool = False) -> None:
        """With `apart`, each image is another call's."""
        on_reply = partial(self._replied, [entry[:2] for entry in entries])
        try:
            images = self._link.arena.pack(ImageBatch.of([image for *_, image in entries]))
        except OverloadedError as error:
            on_reply(error)
            return
        run = Run(images, self._operation, *self._address, len(entries) if apart else 1)
        number = self._link.ask(run, on_reply)
        for row, (call, *_) in enumerate(entries):
            call.sent.append((number, row))

    def _send_group(self, held: list[_Entry]) -> None:
        if wanted := [entry for entry in held if not entry[0].finished.done()]:
            self.send(wanted, apart=True)

    def _replied(self, places: list[tuple[_Call, int]], reply: Results | CnnregError) -> None:
        if isinstance(reply, CnnregError):
            for call, _ in places:
                call.fail(reply)
        else:
            self._settle(places, reply)

    def _settle(self, places: list[tuple[_Call, int]], results: Results) -> None:
        weight = places[0][0].weight
        if count := len(results.rows):
            self._answered.inc(count * weight)
            for row, outcome in zip(
                results.rows.tolist(), self._operation.outcomes(results.columns), strict=True
            ):
                call, place = places[row]
                call.settle(place, outcome)
        for row, error in results.errors.items():
            call, place = places[row]
            if isinstance(error, UnavailableError | OverloadedError):  # the device's trouble: worth a retry
                call.fail(error)
            else:
                call.settle(place, error)
        if count := count + len(results.errors):
            self._admission.finished(count * weight * self.info.views)


class _Routing:
    """Where one reference and operation led when the worker was last asked. Each `Run` checks that."""

    def __init__(self, dispatcher: Dispatcher, request: Load, ready: Ready) -> None:
        self._ready, self._make_target = ready, partial(_Target, dispatcher, request, ready)
        self._stable = self._make_target(numbers := tuple(each.number for each in ready.ensemble.versions))
        self._targets = {numbers: self._stable}

    def target(self, image: bytes | Pixels | Tensor) -> _Target:
        if not self._ready.ensemble.has_canary:
            return self._stable
        content, members = (
            content_of(image),
            zip(self._ready.ensemble.routes, self._ready.models, strict=True),
        )
        # An operation that doesn't suit the canary stays with the stable version.
        numbers = tuple(
            at if (at := route.pick(content).number) in loaded else route.stable.number
            for route, loaded in members
        )
        return self._targets.get(numbers) or self._targets.setdefault(numbers, self._make_target(numbers))


class Dispatcher:
    def __init__(self, link: AsyncLink, admission: Admission, parallel: int) -> None:
        self.link, self.admission, self.parallel = link, admission, parallel
        self._routings = OrderedDict[tuple[str, AnyOperation], _Routing]()

    async def ask(self, request: Request) -> Any:
        reply = asyncio.Future[Any]()
        self.link.ask(request, lambda value: None if reply.done() else reply.set_result(value))
        if isinstance(value := await reply, CnnregError):
            raise value
        return value

    async def run[Outcome](
        self,
        reference: str,
        operation: Operation[Any, Outcome],
        originals: Sequence[bytes | Pixels | Tensor],
        images: list[Input | CnnregError],
        seconds_left: float | None,
    ) -> list[tuple[ModelInfo, Outcome | CnnregError]]:
        """`images` are the `originals`, checked."""
        key, usable = (reference, operation), [each for each in enumerate(images) if not _is_error(each[1])]
        while True:
            # Without an image to run, nothing else would notice that the reference has moved.
            routing = (usable and self._routings.get(key)) or await self._load(Load(*key))
            targets = list(map(routing.target, originals))
            try:
                outcomes: list[Any] = (
                    await self._run(targets, images, usable, seconds_left) if usable else images
                )
                break
            except StaleError:
                if self._routings.get(key) is routing:
                    del self._routings[key]
        answers = [(target.info, outcome) for target, outcome in zip(targets, outcomes, strict=True)]
        for info, outcome in answers:
            if _is_error(outcome):
                metrics.IMAGE_ERRORS.labels(info.name, type(outcome).__name__).inc()
        return answers

    async def _load(self, request: Load) -> _Routing:
        key, ready = (request.reference, request.operation), await self.ask(request)
        routing = self._routings[key] = _Routing(self, request, ready)
        if len(self._routings) > _KNOWN_REQUESTS:
            self._routings.popitem(last=False)
        return routing

    async def _run(
        self,
        targets: list[_Target],
        images: list[Any],
        usable: list[tuple[int, Any]],
        seconds_left: float | None,
    ) -> list[Any]:
        first = usable[0][1]
        weight = len(first.values) if isinstance(first, Tensor) else 1
        pixels = sum(decoded_pixels(image) for _, image in usable)
        admitted = self.admission.admit(weight * len(usable) * targets[0].info.views, pixels, seconds_left)
        call = _Call(images.copy(), len(usable), weight)
        grouped = len(images) == 1 and not isinstance(first, Tensor)
        try:
            if grouped:
                targets[0].grouper.add((call, 0, first))
            else:
                for target in dict.fromkeys(targets[place] for place, _ in usable):
                    target.send([(call, place, image) for place, image in usable if targets[place] is target])
            await call.finished
        except BaseException:
            for number in dict(call.sent):
                self.link.cancel(number, [row for batch, row in call.sent if batch == number])
            raise
        finally:
            self.admission.release(*admitted)
            if grouped:
                targets[0].grouper.finished()
        return call.outcomes


def _is_error(value: object) -> bool:
    return isinstance(value, CnnregError)
