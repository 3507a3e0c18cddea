"""One engine's share of a job: units in, committed parts out."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from cnnreg.errors import CnnregError, InputError, UnavailableError
from cnnreg.registry import Version
from cnnreg.service.batch import rows
from cnnreg.service.batch.ledger import Part, Parts, Settings
from cnnreg.service.batch.reading import Content, End, Item, Origin, Start, read
from cnnreg.service.batch.rows import Row
from cnnreg.service.batch.units import Unit
from cnnreg.service.inference.classifier import Classifier, Outcome
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.inference.programs import NotFiniteError

# A part ends after this long, which is what a crash costs. The first ones are shorter.
FIRST_PART_SECONDS, PART_SECONDS = 0.5, 4.0
PART_ROWS = 8192


@dataclass(frozen=True)
class Assignment:
    """All that a worker is told. It needs no registry."""

    settings: Settings
    versions: list[Version]
    graphs: Mapping[str, Path]  # by hash
    parts: Parts

    @property
    def schema(self) -> pa.Schema:
        vectors = [name for name in rows.VECTORS if getattr(self.settings, name)]
        return rows.schema(vectors, untrained=not all(version.manifest.trained for version in self.versions))


class Scorer:
    def __init__(self, assignment: Assignment, device: str, cores: int | None = None) -> None:
        self._settings, self._parts, self._schema = assignment.settings, assignment.parts, assignment.schema
        self._engine = Engine(open_backend(device, cores))
        self._part_seconds = FIRST_PART_SECONDS
        try:
            self._classifier = Classifier(
                assignment.versions,
                files=lambda version, name: assignment.graphs[version.manifest.files[name].sha256],
                tta=self._settings.tta,
                scales=self._settings.scales,
                features=self._settings.features,
                engine=self._engine,
            )
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._engine.close()

    def score(self, units: Iterable[Unit]) -> Generator[Part]:
        """Each part once it is stored. All units share one stream, so the engine never runs dry between."""
        writes: deque[Future[Part]] = deque()
        with closing(read(units, self._settings.column)) as items, ThreadPoolExecutor(1) as writer:
            for ended in self._cut(self._classify(items)):
                if ended:
                    writes.append(writer.submit(self._commit, *ended))
                while writes and (len(writes) > 2 or writes[0].done()):
                    yield writes.popleft().result()
            yield from (write.result() for write in writes)

    def _classify(self, items: Iterable[Item]) -> Iterator[tuple[Origin | Start | End, Outcome]]:
        tags: deque[Origin | Start | End] = deque()

        def contents() -> Iterator[Content]:
            for tag, content in items:
                tags.append(tag)
                yield content

        return ((tags.popleft(), outcome) for outcome in self._classifier.scores(contents()))

    def _cut(
        self, outcomes: Iterable[tuple[Origin | Start | End, Outcome]]
    ) -> Iterator[tuple[Part, list[Row]] | None]:
        """After each outcome, the part that it ends, if any."""
        unit, start, began = "", 0, time.monotonic()
        held: list[Row] = []
        for tag, outcome in outcomes:
            if isinstance(tag, Start):
                unit, start = tag.unit.key, tag.unit.done
                continue
            # A part ends just before an image, so that a unit's last one isn't empty.
            last = isinstance(tag, End)
            if last or len(held) == PART_ROWS or (held and time.monotonic() - began > self._part_seconds):
                errors = sum(row.record.error is not None for row in held)
                yield Part(unit, start, len(held), errors, getattr(tag, "passed_over", 0), last), held
                start, held, began = start + len(held), [], time.monotonic()
                self._part_seconds = min(2 * self._part_seconds, PART_SECONDS)
            else:
                yield None
            if isinstance(tag, Origin):
                held.append(self._row(tag, outcome))

    def _row(self, origin: Origin, outcome: Outcome) -> Row:
        record = self._classifier.record(origin.source, outcome, self._settings.top)
        if isinstance(outcome, InputError | NotFiniteError):
            return Row(origin, record, None, None)
        if isinstance(outcome, CnnregError):  # the device's fault, not the image's
            raise UnavailableError(f"{outcome} (at {origin.source!r})")
        return Row(
            origin, record, outcome.probabilities if self._settings.probabilities else None, outcome.features
        )

    def _commit(self, part: Part, held: list[Row]) -> Part:
        self._parts.write(part, rows.to_table(held, self._schema))
        return part
