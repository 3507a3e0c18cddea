"""The client for asyncio."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from typing import Any, Self

import grpc

from cnnreg import wire
from cnnreg.client.connection import Connection
from cnnreg.client.requests import (
    PIECES_IN_FLIGHT,
    AnyRecord,
    Piece,
    score_map_request,
    to_classify,
    to_embed,
    to_locate,
)
from cnnreg.inputs import ImageLike, Images, several
from cnnreg.protos import classifier_pb2 as pb
from cnnreg.records import BoxRecord, Embedding, ModelDescription, ModelSummary, Record, ScoreMap, Status


class AsyncClient(Connection):
    """`Client`'s methods as coroutines. Make it inside the event loop that will use it."""

    _grpc = grpc.aio

    async def classify(
        self, model: str, images: Images, *, tta: str | None = None, top: int = 5, scales: Sequence[int] = ()
    ) -> list[Record]:
        images = several(images)
        pieces = to_classify(model, images, tta, top, scales)
        if isinstance(images, (list, tuple)) and len(images) == 1:
            in_memory = isinstance(images[0], bytes)  # nothing to read or encode, so no need for a thread
            (piece,) = pieces if in_memory else await asyncio.to_thread(list, pieces)
            return await self._answer(piece)
        return [record async for record in self._answers(pieces)]

    async def stream(
        self, model: str, images: Images, *, tta: str | None = None, top: int = 5, scales: Sequence[int] = ()
    ) -> AsyncIterator[Record]:
        pieces = to_classify(model, images, tta, top, scales, live=True)
        async with aclosing(self._answers(pieces)) as records:
            async for record in records:
                yield record

    async def embed(
        self, model: str, images: Images, *, tta: str | None = None, scales: Sequence[int] = ()
    ) -> list[Embedding]:
        return [record async for record in self._answers(to_embed(model, images, tta, scales))]

    async def locate(
        self,
        model: str,
        images: Images,
        *,
        top: int | None = None,
        threshold: float | None = None,
        scales: Sequence[int] = (),
    ) -> list[BoxRecord]:
        return [record async for record in self._answers(to_locate(model, images, top, threshold, scales))]

    async def score_map(
        self, model: str, image: ImageLike, *, scale: int | None = None, top: int | None = None
    ) -> ScoreMap:
        request = await asyncio.to_thread(score_map_request, model, image, scale, top)
        return wire.unpack_score_map(await self._call("ScoreMap", request))

    async def models(self) -> list[ModelSummary]:
        response = await self._call("ListModels", pb.ListModelsRequest())
        return [wire.unpack(ModelSummary, each) for each in response.models]

    async def describe(self, model: str) -> ModelDescription:
        return wire.unpack(
            ModelDescription, await self._call("DescribeModel", pb.DescribeModelRequest(model=model))
        )

    async def status(self) -> Status:
        return wire.unpack_status(await self._call("Status", pb.StatusRequest()))

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _answers[Answer: AnyRecord](self, remaining: Iterator[Piece[Answer]]) -> AsyncGenerator[Answer]:
        pending: deque[asyncio.Task[list[Answer]]] = deque()
        try:
            while (piece := await asyncio.to_thread(next, remaining, None)) or pending:
                if piece:
                    pending.append(asyncio.create_task(self._answer(piece)))
                all_due = not piece or piece.urgent
                while pending and (all_due or len(pending) == PIECES_IN_FLIGHT or pending[0].done()):
                    for record in await pending.popleft():
                        yield record
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)

    async def _answer[Answer: AnyRecord](self, piece: Piece[Answer]) -> list[Answer]:
        return piece.records(await self._call(piece.method, piece.request))

    async def _call(self, method: str, request: object) -> Any:
        started, failed = time.monotonic(), 0.0
        while True:
            try:
                response = await self._start(method, request)
            except grpc.RpcError as failure:
                failed = failed or time.monotonic()
                await asyncio.sleep(self._pause_before_retry(failure, started, failed))
            else:
                self._answered = True
                return response
