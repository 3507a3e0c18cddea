"""The kinds that treat a network as a closed box. They need no torch."""

from collections.abc import Sequence

from cnnreg.errors import ConflictError
from cnnreg.explain import drawing
from cnnreg.explain.explanation import Explanation, model_name
from cnnreg.explain.occlusion import occlude
from cnnreg.explain.photos import Photo
from cnnreg.explain.score_maps import score_map
from cnnreg.explain.windows import WindowClassifier, find_class
from cnnreg.registry import Version


def explain_map(
    classifier: WindowClassifier, photo: Photo, name: str | None = None, scale: int | None = None
) -> Explanation:
    """`name` is a class; by default, the top one."""
    index, label, probability = _choose_class(classifier, photo, name)
    heat = score_map(classifier, photo, index, scale)
    x, y = photo.point(heat.pixels, *heat.highest)
    title = f"Where {model_name(classifier.version)} sees “{label}” in {photo.name}"
    caption = f"The class has probability {probability:.1%}. Its score peaks at the cross: x {x}, y {y}."
    facts = {"index": index, "label": label, "probability": probability, "peak": [x, y]}
    return Explanation("map", title, caption, drawing.score_map(heat), facts)


def explain_occlusion(
    classifier: WindowClassifier,
    photo: Photo,
    name: str | None = None,
    side: int | None = None,
    step: int | None = None,
) -> Explanation:
    index, label, probability = _choose_class(classifier, photo, name)
    occlusion = occlude(classifier, photo, index, side, step)
    heat = occlusion.probability
    (x, y), lowest = photo.point(heat.pixels, *heat.lowest), float(heat.values.min())
    title = f"What {model_name(classifier.version)} needs to see “{label}” in {photo.name}"
    caption = (
        f"The probability, {probability:.1%}, is lowest with the grey square "
        f"on the outline, at x {x}, y {y}: {lowest:.1%}."
    )
    picture = drawing.occlusion(occlusion, classifier.version.manifest.labels)
    facts = {"index": index, "label": label, "probability": probability, "lowest": lowest, "minimum": [x, y]}
    return Explanation("occlusion", title, caption, picture, facts)


def explain_curves(versions: Sequence[Version]) -> Explanation:
    errors = {str(version): _errors(version) for version in versions}
    title = "Error during training"
    caption = "Thin lines are the training images, as augmented. Bold lines are the held-out images."
    facts = {"errors": {name: curve._asdict() for name, curve in errors.items()}}
    return Explanation("curves", title, caption, drawing.curves(errors), facts)


def _choose_class(classifier: WindowClassifier, photo: Photo, name: str | None) -> tuple[int, str, float]:
    manifest, probabilities = classifier.version.manifest, classifier.probabilities(photo)
    index = int(probabilities.argmax()) if name is None else find_class(manifest, name)
    return index, manifest.labels[index], float(probabilities[index])


def _errors(version: Version) -> drawing.Curves:
    epochs = version.manifest.details.get("training", {}).get("curves")
    if not epochs:
        raise ConflictError(f"{version} has no training curves; only versions from `cnnreg train` do")
    return drawing.Curves(
        epochs=[epoch["epoch"] for epoch in epochs],
        training=[1 - epoch["accuracy"] for epoch in epochs],
        held_out=[1 - epoch["val_accuracy"] for epoch in epochs],
    )
