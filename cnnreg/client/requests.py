"""From any number of images to requests of a good size, and from responses back to records."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from cnnreg import wire
from cnnreg.errors import CnnregError, UsageError
from cnnreg.inputs import ImageLike, Images, encoded, load
from cnnreg.protos import classifier_pb2 as pb
from cnnreg.records import BoxRecord, Record

PIECE_IMAGES = 32
PIECE_BYTES = 8 * 2**20
PIECES_IN_FLIGHT = 4

Answer = TypeVar("Answer", Record, BoxRecord)


@dataclass
class Piece(Generic[Answer]):
    method: str
    request: pb.ClassifyRequest | pb.LocateRequest
    unpack: Callable[[str, Any], Answer]
    sources: list[str] = field(default_factory=list)
    # An image that can't be read goes as an empty one, so that its record too names the version and protocol.
    unreadable: dict[int, str] = field(default_factory=dict)
    size: int = 0

    def add(self, source: str, content: bytes | CnnregError) -> None:
        if isinstance(content, CnnregError):
            self.unreadable[len(self.sources)], content = str(content), b""
        self.sources.append(source)
        self.request.images.append(content)
        self.size += len(content)

    def records(self, response: pb.ClassifyResponse | pb.LocateResponse) -> list[Answer]:
        records = [self.unpack(*each) for each in zip(self.sources, response.results, strict=True)]
        for place, error in self.unreadable.items():
            records[place].error = error
        return records


def to_classify(
    model: str, images: Images, tta: str | None, top: int, scales: Sequence[int]
) -> Iterator[Piece[Record]]:
    _check_positive(top=[top], scales=scales)
    request = partial(pb.ClassifyRequest, model=model, tta=tta or "", top=top, scales=scales)
    return _pieces(images, lambda: Piece("Classify", request(), wire.unpack_record))


def to_locate(
    model: str, images: Images, top: int | None, threshold: float | None, scales: Sequence[int]
) -> Iterator[Piece[BoxRecord]]:
    _check_positive(top=[] if top is None else [top], scales=scales)
    request = partial(pb.LocateRequest, model=model, top=top or 0, threshold=threshold, scales=scales)
    return _pieces(images, lambda: Piece("Locate", request(), wire.unpack_box_record))


def score_map_request(model: str, image: ImageLike, scale: int | None, top: int | None) -> pb.ScoreMapRequest:
    _check_positive(scale=[] if scale is None else [scale], top=[] if top is None else [top])
    return pb.ScoreMapRequest(model=model, image=encoded(image), scale=scale or 0, top=top or 0)


def _pieces(images: Images, empty: Callable[[], Piece[Answer]]) -> Iterator[Piece[Answer]]:
    """Reads each image only when its piece is due."""
    piece = None
    for source, content in load(images):
        piece = piece or empty()
        piece.add(source, content)
        if len(piece.sources) == PIECE_IMAGES or piece.size >= PIECE_BYTES:
            yield piece
            piece = None
    if piece:
        yield piece


def _check_positive(**arguments: Sequence[int]) -> None:
    for name, values in arguments.items():
        for value in values:
            if not 0 < value < 2**32:
                raise UsageError(f"{value} is out of range for {name}")
