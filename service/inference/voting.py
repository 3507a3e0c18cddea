"""Classification: each view's scores are a vote, added into its image's row of an [images, classes] array."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import compress

import numpy as np

from cnnreg.errors import CnnregError, UsageError
from cnnreg.registry import Version
from cnnreg.registry.manifest import CLASSIFIER, OFFSET
from cnnreg.service.inference import prepared, schedules, views
from cnnreg.service.inference.backend import LoadedGraph
from cnnreg.service.inference.batches import Array, Floats, Mask, Results
from cnnreg.service.inference.engine import Engine, Files, graph_file
from cnnreg.service.inference.jobs import ViewSet, by_size
from cnnreg.service.inference.protocols import Pass, Protocol
from cnnreg.service.inference.schedules import Reals, Schedule, Votes
from cnnreg.service.inference.scores import ACTIVATIONS, NOT_FINITE, NotFiniteError, best_classes, softmax
from cnnreg.service.inference.views import (
    CANVAS,
    COLUMNS,
    DEFERRED,
    IMAGE,
    MIRROR,
    STYLED_CANVAS,
    TILES,
    VOTE,
    WINDOW_ON_CANVAS,
    Ints,
)

_INTEGER_COST = 0.5  # of an INT8 multiply-add, where a float's is 1


class LoadedPass:
    def __init__(self, version: Version, each: Pass, network: LoadedGraph, share: float) -> None:
        self.model, self.views, self.network, sample = str(version), each.views, network, each.sample()
        self.runners = network.runners(each.input_sizes())
        self.crops = each.graph == CLASSIFIER  # or else whole images, which may come in tiles
        self.activation = ACTIVATIONS[version.manifest.activation]
        self.output = "score_map" if each.graph == OFFSET else "logits"
        # Only for crops, since a whole image's tiles are averaged before the softmax.
        if self.crops and self.activation is softmax and prepared.SOFTMAX in network.outputs:
            self.output, self.activation = prepared.SOFTMAX, lambda probabilities, _: probabilities
        self.detects_unfamiliar = "unfamiliarity" in network.outputs
        self.share, self.votes, self.weight = share, sample.shape[1], share / sample.shape[1]
        self.one_crop = self.crops and self.votes == 1
        self.costs = schedules.areas(sample) / np.prod(version.manifest.preprocessing.crop_size)  # in crops
        self.canvas_votes = np.unique(sample[..., CANVAS], axis=1, return_index=True)[1]  # the first on each


class VotingModel:
    """A version, loaded and ready for one protocol."""

    def __init__(self, engine: Engine, version: Version, files: Files, protocol: Protocol) -> None:
        self.version, self.protocol, share = version, protocol, 1 / len(protocol.passes)
        self.networks = [engine.network(version, each.graph, files) for each in protocol.passes]
        pairs = zip(protocol.passes, self.networks, strict=True)
        self.passes = [LoadedPass(version, each, network, share) for each, network in pairs]
        self.method, self.labels = protocol.name, version.manifest.labels
        self.views = 1 if protocol.stops_early else sum(each.votes for each in self.passes)
        self._classifier = partial(graph_file, version, CLASSIFIER, files)
        self._votes: dict[int, tuple[Votes, ...]] = {}

    def check_features(self) -> None:
        if any("features" not in network.outputs for network in self.networks):
            raise UsageError(f"{self.version} offers no features with the protocol {self.method}")

    def prepare_for_ensemble(self) -> None:
        """Count the model's arithmetic now, which would otherwise hold up an ensemble's first batch."""
        if self.protocol.stops_early:
            _ = self._crop_cost

    def votes(self, members: int) -> tuple[Votes, ...]:
        """Its passes, as one of so many models. Only in an ensemble does the cost of its crops matter."""
        if members not in self._votes:
            cost = self._crop_cost if members > 1 else 1
            self._votes[members] = tuple(
                Votes(each.share / members, tuple((cost * each.costs).tolist())) for each in self.passes
            )
        return self._votes[members]

    def threshold(self, members: int) -> float:
        """A tuned threshold says nothing of ensembles or of other scales, so there it only adds caution."""
        usual = self.protocol.threshold
        tuned = self.version.thresholds.get(self.method, usual)
        return max(tuned, usual) if members > 1 or self.protocol.other_scales else tuned

    @cached_property
    def _crop_cost(self) -> float:
        graph = self._classifier()
        return max(1, prepared.multiply_adds(graph)) * (_INTEGER_COST if graph.integer else 1)


class Voting:
    """Reduces to the mean of the models' probabilities, each by its protocol.

    Its columns are `views`, the `top` `classes` with their `scores`, any of the `vectors` named
    `probabilities` and `features`, and `unfamiliar` if a graph can tell. A backbone has no classes.
    With `most_votes`, each pass casts only its first few, in one stage.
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
        self._classifies = bool(models[0].labels)
        self._summed = ["probabilities"] * self._classifies
        self._summed += ["features"] * ("features" in vectors or not self._classifies)
        self._passes = [each for model in models for each in model.passes]
        self.schedule: Schedule | None = None
        if (protocol := models[0].protocol).stops_early and not most_votes:
            votes = sum((model.votes(len(models)) for model in models), ())
            self.schedule = schedules.schedule(votes, protocol.checkpoints)
            self._scales = (self.schedule.scales / self._members).astype(np.float32)
            self.threshold = max(model.threshold(len(models)) for model in models)
        tables = [each.views(sizes) for each in self._passes]
        self.canvases = np.concatenate([self._canvases(*each) for each in enumerate(tables)], axis=1)
        self._tables = [table[:, :most_votes] for table in tables]
        self._stage, self._views = np.zeros((2, len(sizes)), np.int64)
        # [passes, images, values]. Passes are summed apart only where they advance unevenly.
        self._sums: dict[str, Floats] = {}
        self._apart = bool(self.schedule) and len(self._passes) > 1
        detects = any(each.detects_unfamiliar for each in self._passes)
        # The sum of each view's excess over 1.
        self._unfamiliarity = np.zeros(len(sizes)) if detects else None
        self._tiles: dict[tuple[int, int, int], list[list[Array]]] = {}  # by pass, image and vote

    def views(self, rows: Ints) -> Iterator[ViewSet]:
        stages = self._stage[rows]
        self._stage[rows] = stages + 1
        for key, (each, table) in enumerate(zip(self._passes, self._tables, strict=True)):
            if self.schedule:
                images, votes = self.schedule.due[key][stages].nonzero()
                table = table[rows[images], votes]
            else:
                table = table[rows].reshape(-1, COLUMNS)
            outputs = [each.output if name == "probabilities" else name for name in self._summed]
            outputs += ["unfamiliarity"] * each.detects_unfamiliar
            table = table if each.crops else views.split_tiles(table)
            for runner, sized in by_size(each.runners, table) if len(table) else ():
                yield ViewSet(each.model, runner, tuple(outputs), sized, key)

    def add(self, key: int, views: Ints, outputs: Sequence[Array]) -> None:
        each, count = self._passes[key], len(self._views)
        self._views += np.bincount(views[:, IMAGE], minlength=count)
        if each.detects_unfamiliar and self._unfamiliarity is not None:
            *outputs, unfamiliarity = outputs
            plain = views[:, MIRROR] == 0  # a mirror image may be unfamiliar though the image is not
            self._unfamiliarity += np.bincount(views[plain, IMAGE], unfamiliarity[plain, 0] - 1, count)
        if not each.crops and views[:, TILES].max() > 1:
            views, outputs = self._mean_of_tiles(key, views, outputs)
        if not len(views):
            return
        for name, values in zip(self._summed, outputs, strict=True):
            if name == "probabilities":
                values = each.activation(values, 1)
                if values.ndim > 2:  # as in OverFeat: each class's highest probability anywhere on a map
                    values = values.max(axis=(2, 3))
            if name not in self._sums:
                shape = (len(self._passes) if self._apart else 1, count, values.shape[1])
                self._sums[name] = np.zeros(shape, np.float32)
            _add_rows(self._sums[name][key * self._apart], views[:, IMAGE], values, each.weight)

    def undecided(self, rows: Ints) -> Mask:
        """While the remaining votes might overturn the lead. The idea is AdapTTA's (Mocerino et al. 2021)."""
        if not self.schedule:
            return np.zeros(len(rows), bool)
        doubts = self.schedule.doubts[self._stage[rows]]
        return np.asarray((doubts > 0) & (self._leaders(rows)[1] <= self.threshold * doubts))

    def results(self, rows: Ints) -> Results:
        means = {name: self._mean(name, rows) for name in self._summed}
        if self._classifies:
            values, scale = means["probabilities"]
            classes, scores = best_classes(values, self._top)
            scores, finite = scores * scale, np.isfinite(scores[:, 0])
        else:
            classes, scores = np.zeros((len(rows), 0), np.int64), np.zeros((len(rows), 0), np.float32)
            means["probabilities"], finite = (scores, scores), np.isfinite(means["features"][0]).all(axis=1)
        columns = {"views": self._views[rows], "classes": classes, "scores": scores}
        columns |= {name: np.multiply(*means[name]) for name in self._vectors}
        if self._unfamiliarity is not None:
            columns["unfamiliar"] = self._unfamiliarity[rows] > 0
        if finite.all():
            return Results(rows, columns, {})
        errors: dict[int, CnnregError] = dict.fromkeys(rows[~finite].tolist(), NotFiniteError(NOT_FINITE))
        return Results(rows[finite], {name: column[finite] for name, column in columns.items()}, errors)

    def _canvases(self, key: int, table: Ints) -> Ints:
        if all(each.one_crop for each in self._passes):
            return table[..., WINDOW_ON_CANVAS]
        firsts = self._passes[key].canvas_votes
        canvases = table[:, firsts, STYLED_CANVAS]
        if self.schedule:
            canvases[..., -1] |= DEFERRED * (firsts >= self.schedule.cast[1, key])
        return canvases

    def _mean(self, name: str, rows: Ints) -> tuple[Floats, Floats]:
        """The estimate so far, as values and a factor for each row, since often only a few are wanted."""
        sums = self._sums[name]
        if not self.schedule:
            return sums[0].take(rows, axis=0), np.full((1, 1), 1 / self._members, np.float32)
        scales = self._scales.take(self._stage[rows], axis=0)
        if self._apart:
            return np.einsum("piv,ip->iv", sums[:, rows], scales), np.ones((1, 1), np.float32)
        return sums[0].take(rows, axis=0), scales

    def _leaders(self, rows: Ints) -> tuple[Ints, Reals]:
        """Each image's best class so far, and how far it leads the second. A lone class has won."""
        values, scale = self._mean("probabilities", rows)
        classes, best = best_classes(values, 2)
        second = best[:, 1] if best.shape[1] > 1 else -np.inf
        return classes[:, 0], (best[:, 0] - second) * scale[:, 0]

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
