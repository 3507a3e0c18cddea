"""What a model can be asked. An operation says what to load, which views to run and how to reduce them."""

from collections.abc import Collection, Mapping, Sequence
from itertools import repeat
from typing import Any, ClassVar, NamedTuple, Protocol

import msgspec
import numpy as np

from cnnreg.errors import CnnregError, InputError, UsageError
from cnnreg.records import BoxRecord, Embedding, Prediction, Record, ScoreMap
from cnnreg.registry import Version
from cnnreg.service.inference import protocols
from cnnreg.service.inference.backend import LoadedGraph
from cnnreg.service.inference.batches import Array, Floats, ImageBatch
from cnnreg.service.inference.engine import Engine, Files
from cnnreg.service.inference.jobs import Reducer
from cnnreg.service.inference.maps import MapModel
from cnnreg.service.inference.tensors import TensorModel
from cnnreg.service.inference.voting import Voting, VotingModel
from cnnreg.service.locating.model import BoxModel, Located, Selection
from cnnreg.service.requests.ensemble import member_references, one_model

DEFAULT_TOP = 5


class Model(Protocol):
    """A version, loaded for one operation."""

    version: Version
    method: str  # the protocol, or the way that it finds boxes
    labels: tuple[str, ...]
    views: int  # that an image takes at least

    @property
    def networks(self) -> Collection[LoadedGraph]: ...


class ModelInfo(NamedTuple):
    """What answers need to know of the models that gave them."""

    versions: tuple[Version, ...]
    name: str
    method: str
    labels: tuple[str, ...]
    views: int
    untrained: bool | msgspec.UnsetType

    @classmethod
    def of(cls, model: Model) -> ModelInfo:
        version = model.version
        untrained = not version.manifest.trained or msgspec.UNSET
        return cls((version,), str(version), model.method, model.labels, model.views, untrained)

    @classmethod
    def join(cls, members: Sequence[ModelInfo]) -> ModelInfo:
        versions, names, methods, labels, views, untrained = zip(*members, strict=True)
        any_untrained = any(untrained) or msgspec.UNSET
        return cls(sum(versions, ()), "+".join(names), methods[0], labels[0], sum(views), any_untrained)


class Operation[ModelT: Model, Outcome](msgspec.Struct, frozen=True):
    one_model_only: ClassVar[str | None] = None  # what an ensemble can't do

    @classmethod
    def members(cls, reference: str) -> list[str]:
        """The reference of each model that the operation would run."""
        return (
            [one_model(reference, cls.one_model_only)] if cls.one_model_only else member_references(reference)
        )

    def for_loading(self, members: int) -> Operation[ModelT, Any]:
        """The operation that loads its models, with only the fields needed, so that requests share them."""
        return type(self)()

    def load(self, engine: Engine, version: Version, files: Files) -> ModelT:
        raise NotImplementedError

    def warm_up(self, engine: Engine, model: ModelT) -> None:
        """Run the model once, which also shows that it works."""

    def reducer(self, models: Sequence[ModelT], images: ImageBatch) -> Reducer:
        raise NotImplementedError

    def outcomes(self, columns: Mapping[str, Array]) -> list[Outcome]:
        """One for each row of the reducer's results."""
        return list(columns["value"])


class Scores(NamedTuple):
    views: int
    classes: list[int]  # best first
    scores: list[float]
    probabilities: Floats | None
    features: Floats | None
    unfamiliar: bool | None = None  # none if the version can't tell


class Classify(Operation[VotingModel, Scores], frozen=True):
    tta: str | None = None
    scales: tuple[int, ...] = ()
    top: int = DEFAULT_TOP
    probabilities: bool = False  # of every class
    features: bool = False
    cropped: bool = False  # whether the images are pixels that the caller has resized and cropped
    member: bool = False  # for loading: whether it will be weighed against an ensemble's other models

    def __post_init__(self) -> None:
        if self.top < 1:
            raise UsageError(f"top must be at least 1, not {self.top}")

    def protocol_name(self, versions: Sequence[Version]) -> str:
        manifests, vectors = [version.manifest for version in versions], self.probabilities or self.features
        return self.tta or protocols.default_name(manifests, all_probabilities=vectors)

    def for_loading(self, members: int) -> Classify:
        if self.features and members > 1:
            raise UsageError("an ensemble has no features of its own; name one model")
        tta = self.tta or (protocols.FOR_ENSEMBLES if members > 1 else None)
        member = members > 1 and tta is not None and protocols.named(tta).stops_early
        return Classify(
            tta, self.scales, 1, self.probabilities and not tta, self.features, self.cropped, member
        )

    def load(self, engine: Engine, version: Version, files: Files) -> VotingModel:
        if not (version.manifest.labels or self.features):
            raise UsageError(
                f"{version} is a backbone without classes: ask for its features, "
                f"or give it classes with `cnnreg train --from {version} --freeze`"
            )
        if self.cropped:
            protocol = protocols.as_cropped(version.manifest)
        else:
            protocol = protocols.choose(self.protocol_name([version]), version.manifest, self.scales)
        model = VotingModel(engine, version, files, protocol)
        if self.features:
            model.check_features()
        if self.member:
            model.prepare_for_ensemble()
        return model

    def warm_up(self, engine: Engine, model: VotingModel) -> None:
        engine.run(_GREY, Voting([model], _GREY.sizes, top=1, most_votes=1))

    def reducer(self, models: Sequence[VotingModel], images: ImageBatch) -> Reducer:
        vectors = [name for name in ("probabilities", "features") if getattr(self, name)]
        voting = Voting(models, images.sizes, self.top, vectors)
        for model in models if self.cropped else ():
            tall, wide = model.version.manifest.preprocessing.crop_size
            for row, (height, width) in enumerate(images.sizes.tolist()):
                if (height, width) != (tall, wide):
                    wanted = f"{model.version} takes crops of {wide}×{tall} pixels"
                    voting.refused.setdefault(row, InputError(f"{wanted}, not {width}×{height}"))
        return voting

    def outcomes(self, columns: Mapping[str, Array]) -> list[Scores]:
        listed = (columns[name].tolist() for name in ("views", "classes", "scores"))
        vectors = (columns.get(name, repeat(None)) for name in ("probabilities", "features"))
        unfamiliar = columns["unfamiliar"].tolist() if "unfamiliar" in columns else repeat(None)
        return list(map(Scores, *listed, *vectors, unfamiliar, strict=False))

    @staticmethod
    def record(source: str, model: ModelInfo, outcome: Scores | CnnregError) -> Record:
        if isinstance(outcome, CnnregError):
            return Record(source, model.name, model.method, error=str(outcome), untrained=model.untrained)
        labels = map(model.labels.__getitem__, outcome.classes)
        top = list(map(Prediction, outcome.classes, labels, outcome.scores, strict=True))
        unfamiliar = outcome.unfamiliar or msgspec.UNSET
        return Record(source, model.name, model.method, outcome.views, top, None, model.untrained, unfamiliar)


class Features(NamedTuple):
    views: int
    features: Floats


class Embed(Operation[VotingModel, Features], frozen=True):
    """What the network's last layer reads, averaged over a protocol's views."""

    one_model_only = "embed images"
    tta: str | None = None
    scales: tuple[int, ...] = ()

    def for_loading(self, members: int) -> Classify:
        return Classify(self.tta, self.scales, features=True).for_loading(members)

    def reducer(self, models: Sequence[VotingModel], images: ImageBatch) -> Reducer:
        return Voting(models, images.sizes, 1, ["features"])

    def outcomes(self, columns: Mapping[str, Array]) -> list[Features]:
        return list(map(Features, columns["views"].tolist(), columns["features"], strict=True))

    @staticmethod
    def record(source: str, model: ModelInfo, outcome: Features | CnnregError) -> Embedding:
        if isinstance(outcome, CnnregError):
            return Embedding(source, model.name, model.method, error=str(outcome), untrained=model.untrained)
        return Embedding(source, model.name, model.method, *outcome, untrained=model.untrained)


class MapScores(Operation[MapModel, ScoreMap], frozen=True):
    """Scores at every position of the whole image, with its short side resized to `scale` if there is one."""

    one_model_only = "map scores"
    scale: int | None = None
    top: int = 0  # zero for all classes
    output: str = "score_map"

    def load(self, engine: Engine, version: Version, files: Files) -> MapModel:
        return MapModel(engine, version, files)

    def reducer(self, models: Sequence[MapModel], images: ImageBatch) -> Reducer:
        return models[0].reducer(images.sizes, self.scale, self.top, self.output)


class Locate(Operation[BoxModel, Located], frozen=True):
    one_model_only = "locate objects"
    scales: tuple[int, ...] = ()
    selection: Selection = Selection()

    def for_loading(self, members: int) -> Locate:
        return Locate(self.scales)

    def load(self, engine: Engine, version: Version, files: Files) -> BoxModel:
        return BoxModel(engine, version, files, self.scales)

    def warm_up(self, engine: Engine, model: BoxModel) -> None:
        engine.run(_GREY, self.reducer([model], _GREY))

    def reducer(self, models: Sequence[BoxModel], images: ImageBatch) -> Reducer:
        return models[0].reducer(images.sizes, self.selection)

    @staticmethod
    def record(source: str, model: ModelInfo, outcome: Located | CnnregError) -> BoxRecord:
        if isinstance(outcome, CnnregError):
            return BoxRecord(source, model.name, model.method, error=str(outcome), untrained=model.untrained)
        return BoxRecord(
            source, model.name, model.method, outcome.views, outcome.boxes, None, model.untrained
        )


class RunTensor(Operation[TensorModel, dict[str, Array]], frozen=True):
    """An imported graph as it is, on one tensor of the caller's own."""

    one_model_only = "run tensors"
    input: str = ""
    outputs: tuple[str, ...] = ()  # none: all

    def load(self, engine: Engine, version: Version, files: Files) -> TensorModel:
        return TensorModel(engine, version, files)

    def reducer(self, models: Sequence[TensorModel], images: ImageBatch) -> Reducer:
        (tensor,) = images.data
        return models[0].reducer(self.input, tensor, self.outputs)


AnyOperation = Operation[Any, Any]
_GREY = ImageBatch.of([np.full((1, 1, 3), 128, np.uint8)])
