"""The worker's half of the Open Inference calls."""

import asyncio
from collections.abc import Sequence
from functools import partial

import numpy as np

from cnnreg.errors import CnnregError, UsageError
from cnnreg.registry import Route, Version
from cnnreg.registry.references import members
from cnnreg.service.inference.classifier import Outcome, check_ensemble, check_member_count, name_of
from cnnreg.service.inference.programs import Model, crop_classification
from cnnreg.service.rpc.answers import score
from cnnreg.service.rpc.gateway import check_image_count
from cnnreg.service.rpc.open_inference.original import Unchanged
from cnnreg.service.rpc.open_inference.questions import (
    Answer,
    Question,
    best_classes,
    check_outputs,
    raise_failures,
)
from cnnreg.service.rpc.open_inference.signatures import (
    ERROR,
    IMAGE,
    PIXELS,
    PROBABILITIES,
    Signature,
    Tensor,
    common_signature,
    own_signature,
)
from cnnreg.service.rpc.open_inference.tensors import Array
from cnnreg.service.rpc.pool import Served
from cnnreg.service.rpc.worker import Classifying, Worker

_AS_CROPPED = Classifying("center")


async def load(worker: Worker, reference: str) -> None:
    ensemble = await worker.ensemble(reference, Classifying(all_probabilities=True))
    if len(ensemble) == 1 and own_signature(ensemble[0].route.stable.manifest):
        await worker.served(members(reference)[0], Unchanged())


async def describe(worker: Worker, reference: str) -> tuple[list[str], Signature]:
    """The versions that a reference leads to, and the tensors to advertise.

    An imported model shows only its own, since its existing clients choose their tensors from the metadata.
    """
    names = members(reference)
    check_member_count(len(names))
    routes: list[Route] = [await asyncio.to_thread(worker.pool.route, name) for name in names]
    check_ensemble([route.stable for route in routes])
    first = routes[0]
    if len(routes) > 1:
        return [_numbers([route.stable for route in routes])], common_signature(first.stable.manifest)
    versions = [str(version.number) for version in (first.stable, first.canary) if version]
    return versions, own_signature(first.stable.manifest) or common_signature(first.stable.manifest)


async def infer(worker: Worker, question: Question) -> Answer:
    """An imported graph may itself call its input `image` or `pixels`, so the name alone doesn't decide."""
    tensor = question.tensor
    if question.input == IMAGE and tensor.dtype == object and tensor.shape[1:] in ((), (1,)):
        check_outputs(question, (PROBABILITIES, ERROR))
        use = Classifying(question.tta, question.scales, all_probabilities=True)
        scored = await score(worker, question.reference, use, tensor.ravel().tolist(), question.seconds_left)
        return await _answer(question, scored)
    if question.tta not in (None, "center") or question.scales:
        raise UsageError(f"pixels are run as they come; for tta or scales, send files as {IMAGE!r}")
    names = members(question.reference)
    if len(names) == 1 and question.input != PIXELS:
        return await _run_unchanged(worker, names[0], question)
    ensemble = await worker.ensemble(question.reference, _AS_CROPPED)
    version = ensemble[0].route.stable
    if len(names) == 1 and (own := own_signature(version.manifest)) and own.inputs[0].name == PIXELS:
        return await _run_unchanged(worker, names[0], question)
    if (question.input, tensor.dtype.name, tensor.shape[3:]) != (PIXELS, "uint8", (3,)):
        raise _unknown_input(question, version)
    check_outputs(question, (PROBABILITIES, ERROR))
    return await _answer(question, await _score_crops(worker, ensemble, tensor, question.seconds_left))


async def _score_crops(
    worker: Worker, ensemble: Sequence[Served[Model]], crops: Array, seconds_left: float | None
) -> list[tuple[list[Model], Outcome]]:
    check_image_count(len(crops))
    routed = [[member.pick(crop.tobytes()) for member in ensemble] for crop in crops]
    jobs = [
        (name_of(models), partial(crop_classification, crop, models))
        for crop, models in zip(crops, routed, strict=True)
    ]
    return list(zip(routed, await worker.run(jobs, seconds_left), strict=True))


async def _answer(question: Question, scored: Sequence[tuple[list[Model], Outcome]]) -> Answer:
    """A bad image fails the request, unless `error` is asked for: a row of NaN would pass for class 0."""
    routed = [[model.version for model in models] for models, _ in scored]
    labels, outcomes = routed[0][0].manifest.labels, [outcome for _, outcome in scored]
    if ERROR not in question.outputs:
        raise_failures(outcomes, f"; ask for the output {ERROR!r} to have the other images answered")
    missing = np.full(len(labels), np.nan, np.float32)
    rows = [missing if isinstance(each, CnnregError) else each.probabilities for each in outcomes]
    outputs = {}
    for name, top in (question.outputs or {PROBABILITIES: 0}).items():
        if name == ERROR:
            outputs[name] = np.array(
                [[str(each) if isinstance(each, CnnregError) else ""] for each in outcomes], object
            )
        else:
            outputs[name] = await best_classes(np.stack(rows), top, labels) if top else np.stack(rows)
    numbers = [_numbers(versions) for versions in routed]
    return Answer(
        model="+".join(version.name for version in routed[0]),
        version=numbers[0] if len(set(numbers)) == 1 else ",".join(numbers),
        outputs=outputs,
        tta=",".join(dict.fromkeys(models[0].protocol.name for models, _ in scored)),
        untrained=not all(version.manifest.trained for versions in routed for version in versions),
    )


async def _run_unchanged(worker: Worker, reference: str, question: Question) -> Answer:
    """A canary takes whole requests here, as two graphs' outputs need not fit in one tensor."""
    served = await worker.served(reference, Unchanged())
    offer = served.pick(question.tensor.tobytes() if served.route.canary else b"")
    version, original = offer.version, offer.original
    if original is None:
        raise _unknown_input(question, version)
    names = [output.name for output in original.signature.outputs]
    check_outputs(question, names)
    wanted = question.outputs or dict.fromkeys(names, 0)
    # Triton's configurations often hide a batch of one with `reshape`.
    bare = question.tensor.ndim == 3
    tensor = question.tensor[None] if bare else question.tensor
    pieces = original.pieces(question.input, tensor, list(wanted))
    jobs = [(str(version), partial(original.task, piece, tuple(wanted))) for piece in pieces]
    outcomes = await worker.run(jobs, question.seconds_left)
    raise_failures(outcomes)

    outputs = {}
    results = [outcome for outcome in outcomes if not isinstance(outcome, CnnregError)]
    for (name, top), parts in zip(wanted.items(), zip(*results, strict=True), strict=True):
        values, drop_batch = np.concatenate(parts) if len(parts) > 1 else np.asarray(parts[0]), bare
        if top:
            if values.dtype == object or values.size % len(tensor):
                raise UsageError(
                    f"the output {name!r} has no classes to rank; ask for it without classification"
                )
            labels = version.manifest.labels if name == original.signature.output else ()
            values = await best_classes(values.reshape(len(tensor), -1), top, labels)
            drop_batch |= original.input.shape[0] == 1  # as Triton does for a model that doesn't batch
        outputs[name] = values.squeeze(0) if drop_batch and values.shape[:1] == (1,) else values
    return Answer(version.name, str(version.number), outputs, tta=None, untrained=False)


def _numbers(versions: Sequence[Version]) -> str:
    return "+".join(str(version.number) for version in versions)


def _unknown_input(question: Question, version: Version) -> UsageError:
    image, pixels = common_signature(version.manifest).inputs
    sent = Tensor(question.input, question.tensor.dtype.name, question.tensor.shape)
    return UsageError(f"{version} takes {image} or {pixels}, not {sent}")
