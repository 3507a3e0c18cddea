"""Reducing image by image, for operations whose outputs are maps rather than rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from cnnreg.errors import CnnregError
from cnnreg.service.inference.backend import GraphRunner
from cnnreg.service.inference.batches import Array, Mask, Results
from cnnreg.service.inference.jobs import ViewSet, by_size, explained
from cnnreg.service.inference.views import COLUMNS, IMAGE, STYLED_CANVAS, VOTE, Ints, Size, split_tiles

# From an image's row, its views and each view's outputs to its answer. It may raise the image's error.
Finish = Callable[[int, Ints, list[Sequence[Array]]], object]


class Gathering:
    """Keeps the outputs of an image's views, [images, votes, columns], until `finish` can have them all.

    Its one column is `value`. Tiles overlap, so that nothing is seen only in halves.
    """

    def __init__(
        self,
        model: str,
        runners: Mapping[Size, GraphRunner],
        outputs: tuple[str, ...],
        table: Ints,
        finish: Finish,
    ) -> None:
        self.model, self.canvases, self.refused = model, table[..., STYLED_CANVAS], dict[int, CnnregError]()
        self._runners, self._names, self._finish = runners, outputs, finish
        self._table = split_tiles(table.reshape(-1, COLUMNS), overlap=True).copy()
        self._places = np.searchsorted(self._table[:, IMAGE], np.arange(len(table) + 1))
        self._scales, self._table[:, VOTE] = self._table[:, VOTE].copy(), np.arange(len(self._table))
        self._outputs: dict[int, Sequence[Array]] = {}  # by the view's place in the table

    def views(self, rows: Ints) -> Iterator[ViewSet]:
        for runner, table in by_size(self._runners, self._table[np.isin(self._table[:, IMAGE], rows)]):
            yield ViewSet(self.model, runner, self._names, table)

    def add(self, key: int, views: Ints, outputs: Sequence[Array]) -> None:
        self._outputs.update(zip(views[:, VOTE].tolist(), zip(*outputs, strict=True), strict=True))

    def undecided(self, rows: Ints) -> Mask:
        return np.zeros(len(rows), bool)

    def results(self, rows: Ints) -> Results:
        values, errors = {}, {}
        for row in rows.tolist():
            places = range(*self._places[row : row + 2])
            views = self._table[places]
            views[:, VOTE] = self._scales[places]
            try:
                values[row] = self._finish(row, views, [self._outputs.pop(place) for place in places])
            except Exception as error:
                errors[row] = explained(error)
        return Results(np.fromiter(values, np.int64), {"value": np.fromiter(values.values(), object)}, errors)
