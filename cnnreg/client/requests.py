"""From any number of images to requests of a good size, and from responses back to records."""

import time
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import msgspec

from cnnreg import wire
from cnnreg.errors import CnnregError, UsageError
from cnnreg.inputs import ImageLike, Images, encoded, load
from cnnreg.protos import classifier_pb2 as pb
from cnnreg.records import BoxRecord, Embedding, Record

PIECE_IMAGES = 32
PIECE_BYTES = 8 * 2**20
PIECES_IN_FLIGHT = 4
SLOW_SECONDS = 0.1  # the longest that a live source is given to fill a piece

AnyRecord = Record | BoxRecord | Embedding


class Piece[Answer: AnyRecord](msgspec.Struct):
    """One request, and what it takes to turn its response into records."""

    method: str
    request: pb.ClassifyRequest | pb.EmbedRequest | pb.LocateRequest
    unpack: Callable[[str, Any], Answer]
    sources: list[str] = []
    # An image that can't be read goes as an empty one, so that its record too names the version and protocol.
    unreadable: dict[int, str] = {}
    size: int = 0
    urgent: bool = False  # its answers are due before another image is read

    def add(self, source: str, content: bytes | CnnregError) -> None:
        if isinstance(content, CnnregError):
            self.unreadable[len(self.sources)], content = str(content), b""
        self.sources.append(source)
        self.request.images.append(content)
        self.size += len(content)

    def records(self, response: pb.ClassifyResponse | pb.EmbedResponse | pb.LocateResponse) -> list[Answer]:
        records = [self.unpack(*each) for each in zip(self.sources, response.results, strict=True)]
        for place, error in self.unreadable.items():
            records[place].error = error
        return records


def to_classify(
    model: str, images: Images, tta: str | None, top: int, scales: Sequence[int], *, live: bool = False
) -> Iterator[Piece[Record]]:
    """With `live`, images that come slowly are answered as they come."""

    def empty() -> Piece[Record]:
        request = pb.ClassifyRequest(model=model, tta=tta or "", top=top, scales=scales)
        return Piece("Classify", request, wire.unpack_record)

    _check_positive("top", top)
    _check_positive("scales", *scales)
    return _pieces(images, empty, live and not isinstance(images, Sized))


def to_embed(
    model: str, images: Images, tta: str | None, scales: Sequence[int]
) -> Iterator[Piece[Embedding]]:
    def empty() -> Piece[Embedding]:
        return Piece(
            "Embed", pb.EmbedRequest(model=model, tta=tta or "", scales=scales), wire.unpack_embedding
        )

    _check_positive("scales", *scales)
    return _pieces(images, empty, live=False)


def to_locate(
    model: str, images: Images, top: int | None, threshold: float | None, scales: Sequence[int]
) -> Iterator[Piece[BoxRecord]]:
    def empty() -> Piece[BoxRecord]:
        request = pb.LocateRequest(model=model, top=top or 0, threshold=threshold, scales=scales)
        return Piece("Locate", request, wire.unpack_box_record)

    _check_positive("top", top)
    _check_positive("scales", *scales)
    return _pieces(images, empty, live=False)


def score_map_request(model: str, image: ImageLike, scale: int | None, top: int | None) -> pb.ScoreMapRequest:
    _check_positive("scale", scale)
    _check_positive("top", top)
    return pb.ScoreMapRequest(model=model, image=encoded(image), scale=scale or 0, top=top or 0)


def _pieces[Answer: AnyRecord](
    images: Images, empty: Callable[[], Piece[Answer]], live: bool
) -> Iterator[Piece[Answer]]:
    """Read images into pieces, each only when it is due.

    A live source may block for long, so its first image is urgent, and so is any that was slow to come.
    That needs no thread to read ahead, which sources such as a database cursor would forbid.
    """
    piece, first = None, True
    begun = asked = time.monotonic()
    for source, content in load(images):
        piece = piece or empty()
        piece.add(source, content)
        due = len(piece.sources) == PIECE_IMAGES or piece.size >= PIECE_BYTES
        if live:
            now = time.monotonic()
            piece.urgent = first or now - asked >= SLOW_SECONDS
            due, first, asked = due or piece.urgent or now - begun >= SLOW_SECONDS, False, now
        if due:
            yield piece
            piece = None
            begun = asked = time.monotonic()
    if piece:
        piece.urgent = True
        yield piece


def _check_positive(name: str, *values: int | None) -> None:
    for value in values:
        if value is not None and not 0 < value < 2**32:
            raise UsageError(f"{value} is out of range for {name}")
