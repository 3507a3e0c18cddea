"""What Open Inference's calls mean, as operations."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cnnreg.errors import CnnregError, UsageError, listing
from cnnreg.registry import Version
from cnnreg.service.inference.batches import Array, Tensor
from cnnreg.service.inference.scores import best_classes
from cnnreg.service.inference.signatures import Signature, TensorSpec, own_signature
from cnnreg.service.inference.tensors import check_outputs
from cnnreg.service.requests.ensemble import Ensemble
from cnnreg.service.requests.gateway import Gateway
from cnnreg.service.requests.operations import Classify, RunTensor
from cnnreg.service.rpc.open_inference.signatures import ERROR, IMAGE, PIXELS, PROBABILITIES, common_signature

# Formatting more classes than this would hold up other calls.
_CLASSES_ON_THE_LOOP = 1000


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
    tta: str | None
    untrained: bool


async def load(gateway: Gateway, reference: str) -> None:
    if _own_signature(await gateway.load(reference, Classify(probabilities=True))):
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
    """An imported graph may itself call its input `image` or `pixels`, so the name alone doesn't decide."""
    tensor = question.tensor
    if question.input == IMAGE and tensor.dtype == object and tensor.shape[1:] in ((), (1,)):
        operation = Classify(question.tta, question.scales, top=1, probabilities=True)
        return await _classify(gateway, question, operation, tensor.ravel().tolist())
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
    return await _classify(gateway, question, Classify(top=1, probabilities=True, cropped=True), list(tensor))


async def _classify(gateway: Gateway, question: Question, operation: Classify, images: list[Array]) -> Answer:
    """A bad image fails the request, unless `error` is asked for: a row of NaN would pass for class 0."""
    check_outputs(question.outputs, (PROBABILITIES, ERROR))
    answers = await gateway.run(question.reference, operation, images, question.seconds_left)
    models, outcomes = zip(*answers, strict=True)
    if ERROR not in question.outputs:
        _raise_failures(outcomes)
    missing = np.full(len(models[0].labels), np.nan, np.float32)
    rows = np.stack([missing if isinstance(each, CnnregError) else each.probabilities for each in outcomes])
    outputs = {}
    for name, top in (question.outputs or {PROBABILITIES: 0}).items():
        if name == ERROR:
            outputs[name] = np.array(
                [[str(each) if isinstance(each, CnnregError) else ""] for each in outcomes], object
            )
        else:
            outputs[name] = await _ranked(rows, top, models[0].labels) if top else rows
    numbers = [_numbers(model.versions) for model in models]
    return Answer(
        model="+".join(version.name for version in models[0].versions),
        version=numbers[0] if len(set(numbers)) == 1 else ",".join(numbers),
        outputs=outputs,
        tta=",".join(dict.fromkeys(model.method for model in models)),
        untrained=any(model.untrained for model in models),
    )


async def _run_tensor(gateway: Gateway, question: Question) -> Answer:
    """A canary takes whole requests here, as two graphs' outputs need not fit in one tensor."""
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
                raise UsageError(
                    f"the output {name!r} has no classes to rank; ask for it without classification"
                )
            signature = own_signature(version.manifest)
            assert signature is not None
            values = await _ranked(
                values.reshape(len(tensor), -1), top, model.labels * (name == signature.output)
            )
            drop_batch |= signature.inputs[0].shape[0] == 1  # as Triton does for a model that doesn't batch
        outputs[name] = values.squeeze(0) if drop_batch and values.shape[:1] == (1,) else values
    return Answer(version.name, str(version.number), outputs, tta=None, untrained=False)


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
        classes, best = best_classes(scores.astype(np.float64), top)
        table = np.full(classes.shape, "", object)
        for row in np.flatnonzero(~np.isnan(scores).any(axis=1)):
            pairs = zip(best[row].tolist(), classes[row].tolist(), strict=True)
            table[row] = [f"{score:f}:{at}" + (f":{labels[at]}" if labels else "") for score, at in pairs]
        return table

    many = len(scores) * max(top, 32) > _CLASSES_ON_THE_LOOP
    return await asyncio.to_thread(ranked) if many else ranked()
