"""The client for ordinary code."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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
from cnnreg.inputs import ImageLike, Images
from cnnreg.protos import classifier_pb2 as pb
from cnnreg.records import BoxRecord, Embedding, ModelDescription, ModelSummary, Record, ScoreMap, Status


class Client(Connection):
    """Thread-safe. See `Connection` for the arguments."""

    _grpc = grpc

    def classify(
        self, model: str, images: Images, *, tta: str | None = None, top: int = 5, scales: Sequence[int] = ()
    ) -> list[Record]:
        """A record for each path, bytes object, Pillow image or array. A bad image's holds its error."""
        return list(self._answers(to_classify(model, images, tta, top, scales)))

    def stream(
        self, model: str, images: Images, *, tta: str | None = None, top: int = 5, scales: Sequence[int] = ()
    ) -> Iterator[Record]:
        """The same, as the records arrive, reading only a little ahead: for any number of images."""
        return self._answers(to_classify(model, images, tta, top, scales, live=True))

    def embed(
        self, model: str, images: Images, *, tta: str | None = None, scales: Sequence[int] = ()
    ) -> list[Embedding]:
        """Each image's features. Only those of one exact version can be compared."""
        return list(self._answers(to_embed(model, images, tta, scales)))

    def locate(
        self,
        model: str,
        images: Images,
        *,
        top: int | None = None,
        threshold: float | None = None,
        scales: Sequence[int] = (),
    ) -> list[BoxRecord]:
        """Each image's boxes: a detector's from a confidence of 0.3, else five guesses, unless told."""
        return list(self._answers(to_locate(model, images, top, threshold, scales)))

    def score_map(
        self, model: str, image: ImageLike, *, scale: int | None = None, top: int | None = None
    ) -> ScoreMap:
        """At the image's own size, or with a short side of `scale`; of all classes, or the `top` few."""
        return wire.unpack_score_map(self._call("ScoreMap", score_map_request(model, image, scale, top)))

    def models(self) -> list[ModelSummary]:
        return [
            wire.unpack(ModelSummary, each)
            for each in self._call("ListModels", pb.ListModelsRequest()).models
        ]

    def describe(self, model: str) -> ModelDescription:
        return wire.unpack(
            ModelDescription, self._call("DescribeModel", pb.DescribeModelRequest(model=model))
        )

    def status(self) -> Status:
        return wire.unpack_status(self._call("Status", pb.StatusRequest()))

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answers[Answer: AnyRecord](self, pieces: Iterator[Piece[Answer]]) -> Iterator[Answer]:
        pending: deque[Future[list[Answer]]] = deque()
        threads = None
        try:
            for piece in pieces:
                if piece.urgent and not pending:
                    yield from self._answer(piece)
                    continue
                threads = threads or ThreadPoolExecutor(PIECES_IN_FLIGHT)
                pending.append(threads.submit(self._answer, piece))
                while pending and (piece.urgent or len(pending) == PIECES_IN_FLIGHT or pending[0].done()):
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            if threads:
                threads.shutdown(wait=False)

    def _answer[Answer: AnyRecord](self, piece: Piece[Answer]) -> list[Answer]:
        return piece.records(self._call(piece.method, piece.request))

    def _call(self, method: str, request: object) -> Any:
        started, failed = time.monotonic(), 0.0
        while True:
            try:
                response = self._start(method, request)
            except grpc.RpcError as failure:
                failed = failed or time.monotonic()
                time.sleep(self._pause_before_retry(failure, started, failed))
            else:
                self._answered = True
                return response
