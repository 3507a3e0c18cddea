"""Running an operation on any number of images, with their answers in order."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from cnnreg.errors import CnnregError, ConflictError, OverloadedError, UnavailableError
from cnnreg.images import probe
from cnnreg.inputs import Images, load
from cnnreg.registry import Version
from cnnreg.service.inference.batches import Array, ImageBatch, Input, Results
from cnnreg.service.inference.budget import Caller
from cnnreg.service.inference.engine import Engine, Files
from cnnreg.service.inference.jobs import Reducer
from cnnreg.service.requests.operations import Model, ModelInfo, Operation

READ_AHEAD_BYTES = 128 * 2**20
# The engine pays for each chunk as much as for dozens of images, so they are as large as a GPU's batches.
CHUNK_IMAGES, CHUNK_BYTES = 256, 32 * 2**20
_CHUNK_SECONDS = 0.02  # less than between a camera's frames
# Trouble with the device is no fault of one image.
DEVICE_ERRORS = (UnavailableError, OverloadedError, ConflictError)

Content = bytes | CnnregError  # an encoded image, or why it couldn't be read
# Starts a batch, and returns what cancels it.
Submit = Callable[[ImageBatch, Callable[[Results], None]], Callable[[], None]]


class Chunk[Tag](NamedTuple):
    """Consecutive images, of which there may be none."""

    tag: Tag
    contents: Sequence[Content]


class Loaded[ModelT: Model]:
    """An ensemble's versions, loaded for an operation in this process."""

    def __init__[Outcome](
        self, engine: Engine, operation: Operation[ModelT, Outcome], versions: Sequence[Version], files: Files
    ) -> None:
        loading = operation.for_loading(len(versions))
        self.engine, self.models = engine, [loading.load(engine, version, files) for version in versions]
        self.info = ModelInfo.join([ModelInfo.of(model) for model in self.models])

    def outcomes[Outcome](
        self, operation: Operation[ModelT, Outcome], images: Iterable[Content]
    ) -> Iterator[Outcome | CnnregError]:
        return each_outcome(self.engine, partial(operation.reducer, self.models), operation.outcomes, images)

    def named_outcomes[Outcome](
        self, operation: Operation[ModelT, Outcome], images: Images
    ) -> Iterator[tuple[str, Outcome | CnnregError]]:
        """For whatever users call an image, with its name."""
        sources: deque[str] = deque()

        def contents() -> Iterator[Content]:
            for source, content in load(images):
                sources.append(source)
                yield content

        return ((sources.popleft(), outcome) for outcome in self.outcomes(operation, contents()))

    def run[Outcome](self, operation: Operation[ModelT, Outcome], images: Sequence[Input]) -> list[Outcome]:
        """One batch, in which any image's error is raised."""
        batch = ImageBatch.of(images)
        return operation.outcomes(self.engine.run(batch, operation.reducer(self.models, batch)))


def checked(content: Content) -> Input | CnnregError:
    """The image's header, if it is within the limits."""
    try:
        return content if isinstance(content, CnnregError) else probe(content)
    except CnnregError as error:
        return error.with_traceback(None)


def submitter(engine: Engine, reducer: Callable[[ImageBatch], Reducer]) -> Submit:
    """For one caller."""
    caller = Caller()
    return lambda images, deliver: engine.submit(images, reducer(images), caller, deliver).cancel


def chunk_size(window: int) -> int:
    return min(CHUNK_IMAGES, window // 4)


def chunked[Tag](
    items: Iterable[tuple[Tag, Content]], most: int, seconds: float
) -> Generator[Chunk[list[Tag]]]:
    """A chunk also ends after `seconds`, so that a slow source doesn't hold back what it has given."""
    tags, contents, size, deadline = list[Tag](), list[Content](), 0, time.monotonic() + seconds
    for tag, content in items:
        tags.append(tag)
        contents.append(content)
        size += len(content) if isinstance(content, bytes) else 0
        if len(tags) == most or size >= CHUNK_BYTES or time.monotonic() > deadline:
            yield Chunk(tags, contents)
            tags, contents, size, deadline = [], [], 0, time.monotonic() + seconds
    if tags:
        yield Chunk(tags, contents)


def each_outcome[Outcome](
    engine: Engine,
    reducer: Callable[[ImageBatch], Reducer],
    outcomes: Callable[[Mapping[str, Array]], list[Outcome]],
    images: Iterable[Content],
) -> Iterator[Outcome | CnnregError]:
    """Each encoded image's outcome or error, in order. Errors among the images keep their place."""
    window = engine.backend.capacity.window
    chunks = chunked(((None, image) for image in images), chunk_size(window), _CHUNK_SECONDS)
    for _, span, results in stream(submitter(engine, reducer), window, chunks):
        answered = iter(outcomes(results.columns) if len(results.rows) else ())
        for row in range(len(span)):
            yield results.errors[row] if row in results.errors else next(answered)


def stream[Tag](
    submit: Submit, window: int, chunks: Iterable[Chunk[Tag]]
) -> Generator[tuple[Tag, range, Results]]:
    """Each chunk's results, a span of its images at a time, in order. Their rows count from the span's start.

    It reads ahead by `window` images, to keep the device busy. A fault of the device is raised.
    """
    pending, arrivals = deque[_Pending[Tag]](), SimpleQueue[tuple[_Pending[Tag], Results]]()

    def ready(most_images: int) -> Iterator[tuple[Tag, range, Results]]:
        """What has finished, after waiting until there is room."""
        while pending:
            first = pending[0]
            if (finished := first.take()) is not None:
                yield first.tag, *finished
            if first.given == len(first.done):
                pending.popleft()
                continue
            images, size = sum(len(each.done) for each in pending), sum(each.size for each in pending)
            if arrivals.empty() and images < most_images and size <= READ_AHEAD_BYTES:
                return
            for _ in range(max(1, arrivals.qsize())):
                chunk, results = arrivals.get()
                chunk.add(results)

    try:
        for chunk in chunks:
            pending.append(_Pending(chunk, submit, arrivals.put))
            yield from ready(window)
        yield from ready(0)
    finally:
        for each in pending:
            each.cancel()


class _Pending[Tag]:
    """A chunk whose results arrive in any order."""

    def __init__(
        self, chunk: Chunk[Tag], submit: Submit, arrived: Callable[[tuple[_Pending[Tag], Results]], None]
    ) -> None:
        images = list(map(checked, chunk.contents))
        self.tag, self.given = chunk.tag, 0
        self.size = sum(len(each) for each in chunk.contents if isinstance(each, bytes))
        self._errors = {place: each for place, each in enumerate(images) if isinstance(each, CnnregError)}
        self._columns: dict[str, Array] = {}
        self.done, self._answered = np.zeros((2, len(images)), bool)
        self.done[list(self._errors)] = True
        (self._places,) = (~self.done).nonzero()
        self.cancel: Callable[[], None] = lambda: None
        if usable := [each for each in images if not isinstance(each, CnnregError)]:
            self.cancel = submit(ImageBatch.of(usable), lambda results: arrived((self, results)))

    def add(self, results: Results) -> None:
        places = self._places[results.rows]
        for name, column in results.columns.items():
            if name not in self._columns:
                self._columns[name] = np.empty((len(self.done), *column.shape[1:]), column.dtype)
            self._columns[name][places] = column
        self.done[places] = self._answered[places] = True
        for row, error in results.errors.items():
            if isinstance(error, DEVICE_ERRORS):
                raise error
            self._errors[place := int(self._places[row])], self.done[place] = error, True
        if results.last:
            self.cancel = lambda: None  # it holds the job, which holds this

    def take(self) -> tuple[range, Results] | None:
        """The finished images that follow those already given, if there are any or the chunk is empty."""
        start, count = self.given, len(self.done)
        self.given = count if self.done.all() else int(self.done.argmin())
        if count and self.given == start:
            return None
        span, (rows,) = range(start, self.given), self._answered[start : self.given].nonzero()
        columns = {name: column[start + rows] for name, column in self._columns.items()}
        errors = {place - start: error for place, error in self._errors.items() if place in span}
        return span, Results(rows, columns, errors)
