"""The client for ordinary code."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, Self

import grpc
import tenacity

from cnnreg import wire
from cnnreg.client.connection import Connection
from cnnreg.client.requests import PIECES_IN_FLIGHT, Answer, Piece, score_map_request, to_classify, to_locate
from cnnreg.inputs import ImageLike, Images
from cnnreg.protos import classifier_pb2 as pb
from cnnreg.records import BoxRecord, ModelDescription, ModelSummary, Record, ScoreMap


class Client(Connection):
    """Thread-safe. See `Connection` for the arguments."""

    _grpc = grpc

    def classify(
        self, model: str, images: Images, *, tta: str | None = None, top: int = 5, scales: Sequence[int] = ()
    ) -> list[Record]:
        """A record for each path, bytes object, Pillow image or array. A bad image's holds its error."""
        return list(self.stream(model, images, tta=tta, top=top, scales=scales))

    def stream(
        self, model: str, images: Images, *, tta: str | None = None, top: int = 5, scales: Sequence[int] = ()
    ) -> Iterator[Record]:
        """The same, as the records arrive, reading only a little ahead: for any number of images."""
        return self._answers(to_classify(model, images, tta, top, scales))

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

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answers(self, remaining: Iterator[Piece[Answer]]) -> Iterator[Answer]:
        first = list(islice(remaining, 2))
        if len(first) == 1:
            yield from self._answer(first[0])
            return
        pending: deque[Future[list[Answer]]] = deque()
        threads = ThreadPoolExecutor(PIECES_IN_FLIGHT)
        try:
            for piece in chain(first, remaining):
                pending.append(threads.submit(self._answer, piece))
                if len(pending) == PIECES_IN_FLIGHT:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            threads.shutdown(wait=False)

    def _answer(self, piece: Piece[Answer]) -> list[Answer]:
        return piece.records(self._call(piece.method, piece.request))

    def _call(self, method: str, request: object) -> Any:
        def attempt() -> Any:
            with self._our_errors():
                return self._start(method, request)

        return tenacity.Retrying(**self._retry_policy())(attempt)
