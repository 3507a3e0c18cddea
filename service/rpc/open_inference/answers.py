"""What Open Inference's calls mean, as operations."""

import asyncio
from collections.abc import Awaitable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from cnnreg.errors import CnnregError, ConflictError, UsageError, listing
from cnnreg.registry import Version
from cnnreg.service.inference.batches import Array, Tensor
from cnnreg.service.inference.scores import best_classes
from cnnreg.service.inference.signatures import Signature, TensorSpec, own_signature
from cnnreg.service.inference.tensors import check_outputs
from cnnreg.service.requests.ensemble import Ensemble
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.requests.operations import Classify, ModelInfo, RunTensor, Scores
from cnnreg.service.rpc.open_inference.signatures import (
    ERROR,
    FEATURES,
    IMAGE,
    OUTPUTS,
    PIXELS,
    PROBABILITIES,
    UNFAMILIAR,
    common_signature,
    usual_output,
)

# Formatting more classes than this would hold up other calls.
_CLASSES_ON_THE_LOOP = 1000
_NO_CLASSES = "the output {!r} has no classes to rank; ask for it without classification"


@dataclass(frozen=True)
class Question:
    reference: str
    input: str
    tensor: Array
    outputs: Mapping[str, int]  # name → how many best classes, or 0 for the tensor itself; none: the usual
    tta: str | None
    scales: tuple[int, ...]
    seconds_left: float | None


@dataclass(frozen=True)
class Answer:
    model: str
    version: str
    outputs: dict[str, Array]
    parameters: dict[str, bool | str] = field(default_factory=dict)


async def load(gateway: Gateway, reference: str) -> None:
    classes = await _has_classes(gateway, reference)
    if _own_signature(await gateway.load(reference, Classify(probabilities=classes, features=not classes))):
        await gateway.load(reference, RunTensor())


async def describe(gateway: Gateway, reference: str, pixels_only: bool) -> tuple[list[str], Signature]:
    """The versions that a reference leads to, and the tensors to advertise.

    An imported model shows only its own, since its existing clients choose their tensors from the metadata.
    """
    ensemble = await gateway.resolve(reference)
    first, *others = ensemble.routes
    canary = [str(first.canary.number)] if first.canary and not others else []
    own = _own_signature(ensemble)
    if own and (not pixels_only or own.inputs[0].name == PIXELS):
        signature = own
    else:
        signature = common_signature(first.stable.manifest, pixels_only=pixels_only)
    return [_numbers(ensemble.versions), *canary], signature


async def infer(gateway: Gateway, question: Question) -> Answer:
    """Run files, crops or a graph's own tensor. That may be named `image` too, so its type also decides."""
    tensor = question.tensor
    if question.input == IMAGE and tensor.dtype == object and tensor.shape[1:] in ((), (1,)):
        return await _classify(gateway, question, tensor.ravel().tolist(), cropped=False)
    if question.tta not in (None, "center") or question.scales:
        raise UsageError(f"pixels are run as they come; for tta or scales, send files as {IMAGE!r}")
    ensemble = await gateway.resolve(question.reference)
    (version, *_), own = ensemble.versions, _own_signature(ensemble)
    its_own = own and (question.input != PIXELS or own.inputs[0].name == PIXELS)
    if its_own and tensor.dtype != object:
        return await _run_tensor(gateway, question)
    if (question.input, tensor.dtype.name, tensor.shape[3:]) != (PIXELS, "uint8", (3,)):
        inputs = (own if own and its_own else common_signature(version.manifest)).inputs
        sent = TensorSpec(question.input, tensor.dtype.name, tensor.shape)
        raise UsageError(f"{version} takes {' or '.join(map(str, inputs))}, not {sent}")
    return await _classify(gateway, question, list(tensor), cropped=True)


async def _classify(gateway: Gateway, question: Question, images: list[Array], *, cropped: bool) -> Answer:
    """Run images. A bad one fails the request unless `error` is asked for, as NaN would pass for class 0."""
    check_outputs(question.outputs, OUTPUTS)
    if ranked := [name for name, top in question.outputs.items() if top and name in (FEATURES, UNFAMILIAR)]:
        raise UsageError(_NO_CLASSES.format(ranked[0]))

    def run(vectors: Collection[str]) -> Awaitable[list[tuple[ModelInfo, Scores | CnnregError]]]:
        tta = None if cropped else question.tta
        operation = Classify(tta, question.scales, 1, PROBABILITIES in vectors, FEATURES in vectors, cropped)
        return gateway.run(question.reference, operation, images, question.seconds_left)

    vectors = question.outputs.keys() & {PROBABILITIES, FEATURES}
    try:
        answers = await run(vectors or [PROBABILITIES])
    except UsageError:  # only then is it worth asking the worker whether this is a backbone
        if vectors or await _has_classes(gateway, question.reference):
            raise
        answers = await run([FEATURES])
    models, outcomes = zip(*answers, strict=True)
    wanted = question.outputs or {usual_output(models[0].versions[0].manifest): 0}
    if ERROR not in wanted:
        _raise_failures(outcomes)
    outputs = {name: _output(name, outcomes, len(models[0].labels)) for name in wanted}
    if top := wanted.get(PROBABILITIES):
        outputs[PROBABILITIES] = await _ranked(outputs[PROBABILITIES], top, models[0].labels)
    numbers = [_numbers(model.versions) for model in models]
    parameters: dict[str, bool | str] = {"tta": ",".join(dict.fromkeys(model.method for model in models))}
    if any(model.untrained for model in models):
        parameters["untrained"] = True
    return Answer(
        model="+".join(version.name for version in models[0].versions),
        version=numbers[0] if len(set(numbers)) == 1 else ",".join(numbers),
        outputs=outputs,
        parameters=parameters,
    )


async def _has_classes(gateway: Gateway, reference: str) -> bool:
    return bool((await gateway.resolve(reference)).versions[0].manifest.labels)


def _output(name: str, outcomes: Sequence[Scores | CnnregError], classes: int) -> Array:
    """One of the outputs that every version has, with a row for each image."""
    if name == ERROR:
        return np.array([[str(each) if isinstance(each, CnnregError) else ""] for each in outcomes], object)
    values = [None if isinstance(each, CnnregError) else getattr(each, name) for each in outcomes]
    if name == UNFAMILIAR:
        return np.array(values, bool)[:, None]
    widths = {len(row) for row in values if row is not None} or {classes if name == PROBABILITIES else 0}
    if len(widths) > 1:
        raise ConflictError("the canary's features are of another size; name one version")
    missing = np.full(widths.pop(), np.nan, np.float32)
    return np.stack([missing if row is None else row for row in values])


async def _run_tensor(gateway: Gateway, question: Question) -> Answer:
    """Run an imported graph as it is. A canary takes whole requests, as two graphs' outputs may differ."""
    # Triton's configurations often hide a batch of one with `reshape`.
    bare = question.tensor.ndim == 3
    tensor = question.tensor[None] if bare else question.tensor
    operation = RunTensor(question.input, tuple(question.outputs))
    ((model, outputs),) = await gateway.run(
        question.reference, operation, [Tensor(tensor)], question.seconds_left
    )
    if isinstance(outputs, CnnregError):
        raise outputs
    (version,) = model.versions
    for name, values in outputs.items():
        drop_batch = bare
        if top := question.outputs.get(name):
            if values.dtype == object or values.size % len(tensor):
                raise UsageError(_NO_CLASSES.format(name))
            signature = own_signature(version.manifest)
            assert signature is not None
            values = await _ranked(
                values.reshape(len(tensor), -1), top, model.labels * (name == signature.output)
            )
            drop_batch |= signature.inputs[0].shape[0] == 1  # as Triton does for a model that doesn't batch
        outputs[name] = values.squeeze(0) if drop_batch and values.shape[:1] == (1,) else values
    return Answer(version.name, str(version.number), outputs)


def _own_signature(ensemble: Ensemble) -> Signature | None:
    return own_signature(ensemble.versions[0].manifest) if len(ensemble.versions) == 1 else None


def _numbers(versions: Sequence[Version]) -> str:
    return "+".join(str(version.number) for version in versions)


def _raise_failures(outcomes: Sequence[object]) -> None:
    if failures := {place: each for place, each in enumerate(outcomes) if isinstance(each, CnnregError)}:
        (place, error), *others = failures.items()
        if len(outcomes) == 1:
            raise error
        also = f" (also failed: {listing(place for place, _ in others)})" if others else ""
        advice = f"; ask for the output {ERROR!r} to have the other images answered"
        raise type(error)(f"image {place}: {error}{also}{advice * (len(failures) < len(outcomes))}")


async def _ranked(scores: Array, top: int, labels: Sequence[str]) -> Array:
    """The classification extension: `score:index:label`, best first, and empty for a row without scores."""

    def ranked() -> Array:
        classes, _ = best_classes(np.maximum(scores, np.finfo(np.float64).min), top)
        table = np.full(classes.shape, "", object)
        for row in np.flatnonzero(~np.isnan(scores).any(axis=1)):
            pairs = zip(scores[row, classes[row]].tolist(), classes[row].tolist(), strict=True)
            table[row] = [f"{score:f}:{at}" + (f":{labels[at]}" if labels else "") for score, at in pairs]
        return table

    many = len(scores) * max(top, 32) > _CLASSES_ON_THE_LOOP
    return await asyncio.to_thread(ranked) if many else ranked()
