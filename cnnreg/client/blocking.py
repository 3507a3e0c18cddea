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
from cnnreg.client.requests import PIECES_IN_FLIGHT, Piece, pieces, score_map_request
from cnnreg.inputs import ImageLike, Images
from cnnreg.protos import classifier_pb2 as pb
from cnnreg.records import ModelDescription, ModelSummary, Record, ScoreMap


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
        remaining = pieces(model, images, tta, top, scales)
        first = list(islice(remaining, 2))
        if len(first) == 1:
            yield from self._classify(first[0])
            return
        pending: deque[Future[list[Record]]] = deque()
        threads = ThreadPoolExecutor(PIECES_IN_FLIGHT)
        try:
            for piece in chain(first, remaining):
                pending.append(threads.submit(self._classify, piece))
                if len(pending) == PIECES_IN_FLIGHT:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()
        finally:
            threads.shutdown(wait=False)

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

    def _classify(self, piece: Piece) -> list[Record]:
        return piece.records(self._call("Classify", piece.request))

    def _call(self, method: str, request: object) -> Any:
        def attempt() -> Any:
            with self._our_errors():
                return self._start(method, request)

        return tenacity.Retrying(**self._retry_policy())(attempt)
