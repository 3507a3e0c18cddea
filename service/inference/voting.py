"""Classification: each view's softmax is a vote, added into its image's row of an [images, classes] array."""

from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np

from cnnreg.errors import CnnregError, UsageError
from cnnreg.registry import Version
from cnnreg.registry.manifest import OFFSET
from cnnreg.service.inference import views
from cnnreg.service.inference.backend import Network
from cnnreg.service.inference.batches import Array, Floats, Mask, Results
from cnnreg.service.inference.engine import Engine, Files
from cnnreg.service.inference.jobs import ViewSet, by_size
from cnnreg.service.inference.protocols import Pass, Protocol
from cnnreg.service.inference.scores import NOT_FINITE, NotFiniteError, best_classes, softmax
from cnnreg.service.inference.views import CANVAS, COLUMNS, IMAGE, TILES, VOTE, Ints

# How far the best class must lead after one vote for the protocol to stop. See docs/protocols.md.
SAFE_LEAD = 0.6


class LoadedPass:
    def __init__(self, model: str, each: Pass, network: Network, share: float) -> None:
        self.model, self.views, self.network, sample = model, each.views, network, each.sample()
        self.runners = network.runners(each.input_sizes())
        self.output = "score_map" if each.graph == OFFSET else "logits"
        self.votes, self.weight = sample.shape[1], share / sample.shape[1]
        self.canvas_votes = np.unique(sample[..., CANVAS], axis=1, return_index=True)[1]  # one on each canvas


class VotingModel:
    """A version, loaded and ready for one protocol."""

    def __init__(self, engine: Engine, version: Version, files: Files, protocol: Protocol) -> None:
        self.version, self.protocol, share = version, protocol, 1 / len(protocol.passes)
        self.networks = [engine.network(version, each.graph, files) for each in protocol.passes]
        pairs = zip(protocol.passes, self.networks, strict=True)
        self.passes = [LoadedPass(str(version), each, network, share) for each, network in pairs]
        self.method, self.labels = protocol.name, version.manifest.labels
        self.views = min((*protocol.checkpoints, sum(each.votes for each in self.passes)))

    def check_features(self) -> None:
        if any("features" not in network.outputs for network in self.networks):
            raise UsageError(f"{self.version} offers no features with the protocol {self.method}")


class Voting:
    """Reduces to the mean of the models' probabilities, each by its protocol.

    Its columns are `views`, the `top` `classes` with their `scores`, and any of the `vectors` named
    `probabilities` and `features`. With `most_votes`, each pass casts only its first few.
    """

    def __init__(
        self,
        models: Sequence[VotingModel],
        sizes: Ints,
        top: int,
        vectors: Sequence[str] = (),
        most_votes: int | None = None,
    ) -> None:
        self.model, self.refused = str(models[0].version), dict[int, CnnregError]()
        self._top, self._vectors, self._members = top, vectors, len(models)
        self._passes = [each for model in models for each in model.passes]
        tables = [each.views(sizes) for each in self._passes]
        pairs = zip(tables, self._passes, strict=True)
        self.canvases = np.concatenate([table[:, each.canvas_votes, CANVAS] for table, each in pairs], axis=1)
        self._tables = [table[:, :most_votes] for table in tables]
        # The votes cast by the end of each stage. A protocol that stops early has one pass.
        self._total = max(table.shape[1] for table in self._tables)
        early = [votes for votes in models[0].protocol.checkpoints if votes < self._total]
        self._ends, self._staged = np.array([0, *early, self._total]), bool(early)
        self._stage, self._views = np.zeros((2, len(sizes)), np.int64)
        self._sums: dict[str, Floats] = {}
        self._tiles: dict[tuple[int, int, int], list[list[Array]]] = {}  # by pass, image and vote

    def views(self, rows: Ints) -> Iterator[ViewSet]:
        extra = ("features",) if "features" in self._vectors else ()
        stages = self._stage[rows, None]
        self._stage[rows] += 1
        for key, (each, table) in enumerate(zip(self._passes, self._tables, strict=True)):
            table = table[rows]
            if self._staged:
                votes = table[..., VOTE]
                table = table[(self._ends[stages] <= votes) & (votes < self._ends[stages + 1])]
            for runner, sized in by_size(each.runners, views.split_tiles(table.reshape(-1, COLUMNS))):
                yield ViewSet(each.model, runner, (each.output, *extra), sized, key)

    def add(self, key: int, views: Ints, outputs: Sequence[Array]) -> None:
        self._views += np.bincount(views[:, IMAGE], minlength=len(self._views))
        if views[:, TILES].max() > 1:
            views, outputs = self._mean_of_tiles(key, views, outputs)
        if not len(views):
            return
        probabilities = softmax(outputs[0], axis=1)
        if probabilities.ndim > 2:  # as in OverFeat: each class's highest probability anywhere on a map
            probabilities = probabilities.max(axis=(2, 3))
        for name, values in zip(("probabilities", "features"), (probabilities, *outputs[1:]), strict=False):
            if name not in self._sums:
                self._sums[name] = np.zeros((len(self._views), values.shape[1]), np.float32)
            _add_rows(self._sums[name], views[:, IMAGE], values, self._passes[key].weight)

    def undecided(self, rows: Ints) -> Mask:
        """While the remaining votes might overturn the lead. The idea is AdapTTA's (Mocerino et al. 2021)."""
        if not self._staged or self._sums["probabilities"].shape[1] == 1:
            return np.zeros(len(rows), bool)
        cast, total = self._ends[self._stage[rows]], self._total
        _, best = best_classes(self._sums["probabilities"][rows], 2)
        lead = (best[:, 0] - best[:, 1]) * total / (cast * self._members)
        return np.asarray(
            (cast < total) & (lead <= SAFE_LEAD * (total - cast) / ((total - 1) * np.sqrt(cast)))
        )

    def results(self, rows: Ints) -> Results:
        classes, scores = best_classes(self._sums["probabilities"][rows], self._top)
        # The weights of all the votes cast sum to the inverse of this.
        scale = (self._total / self._members / self._ends[self._stage[rows], None]).astype(np.float32)
        columns = {"views": self._views[rows], "classes": classes, "scores": scores * scale}
        columns |= {name: self._sums[name][rows] * scale for name in self._vectors}
        if (finite := np.isfinite(scores[:, 0])).all():
            return Results(rows, columns, {})
        errors: dict[int, CnnregError] = dict.fromkeys(rows[~finite].tolist(), NotFiniteError(NOT_FINITE))
        return Results(rows[finite], {name: column[finite] for name, column in columns.items()}, errors)

    def _mean_of_tiles(self, key: int, views: Ints, outputs: Sequence[Array]) -> tuple[Ints, list[Array]]:
        """A view for each vote that these complete, with the mean of its tiles' outputs."""
        means = []
        for (image, vote, count), *values in zip(
            views[:, [IMAGE, VOTE, TILES]].tolist(), *outputs, strict=True
        ):
            tiles = self._tiles.setdefault((key, image, vote), [])
            tiles.append(values)
            complete = len(tiles) == count and self._tiles.pop((key, image, vote))
            means.append(complete and [np.mean(each, axis=0) for each in zip(*tiles, strict=True)])
        outputs = [np.array(each) for each in zip(*compress(means, means), strict=True)]
        return views[list(map(bool, means))], outputs


def _add_rows(sums: Floats, images: Ints, values: Floats, weight: float) -> None:
    """Add weighted rows, in the order of their images. NumPy's `add.at` would take ten times as long."""
    values *= weight
    longest = int(np.bincount(images).max())
    for first in range(longest):  # rows that far apart are of different images
        rows = images[first::longest]
        in_one_run = rows[-1] - rows[0] == len(rows) - 1  # then they are added in place
        sums[slice(rows[0], rows[-1] + 1) if in_one_run else rows] += values[first::longest]
