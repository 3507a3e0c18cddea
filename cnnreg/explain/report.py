"""One page with every kind that applies to a version, and the reason for each that doesn't."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cnnreg.errors import ConflictError, InputError
from cnnreg.explain import outside
from cnnreg.explain.explanation import Explanation, model_name
from cnnreg.explain.photos import Photo
from cnnreg.explain.windows import WindowClassifier, find_class
from cnnreg.pages import image_uri, write_page
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import WEIGHTS

Remark = Callable[[str], None]
# A kind, with the work that makes it or the reason why there is none.
Step = tuple[str, Callable[[], Explanation] | str]

_NO_PHOTO, _NO_DATA = "needs an IMAGE", "needs --data"
_INSIDE = ("activations", "deconv", "filters", "top9", "evolution", "responses")


@dataclass(frozen=True, kw_only=True)
class ReportRequest:
    photos: Sequence[Photo] = ()
    class_name: str | None = None
    layer: str | None = None
    data: Path | None = None
    limit: int
    epochs: Path | None = None


@dataclass
class Report:
    model: str
    explanations: list[Explanation] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # why, by kind

    def write(self, path: Path) -> None:
        sections = [(explanation, image_uri(explanation.picture)) for explanation in self.explanations]
        write_page(path, Path(__file__).with_name("report.html"), report=self, sections=sections)


def make_report(
    registry: Registry, classifier: WindowClassifier, request: ReportRequest, remark: Remark = lambda _: None
) -> Report:
    version = classifier.version
    # All steps are planned before one runs, so that a wrong option is refused at once.
    steps = [
        *_photo_steps(classifier, request),
        *_inside_steps(registry, version, request, remark),
        ("curves", partial(outside.explain_curves, [version])),
    ]
    report = Report(model_name(version))
    for kind, work in steps:
        try:
            if isinstance(work, str):
                raise ConflictError(work)
            report.explanations.append(work())
        except (ConflictError, InputError) as reason:
            report.left_out[kind] = str(reason)
    if not report.explanations:
        raise ConflictError(f"there is nothing to show of {version} alone; give an IMAGE too")
    return report


def _photo_steps(classifier: WindowClassifier, request: ReportRequest) -> Iterator[Step]:
    if request.class_name is not None:
        find_class(classifier.version.manifest, request.class_name)
    if not request.photos:
        yield from (("map", _NO_PHOTO), ("occlusion", _NO_PHOTO))
    for photo in request.photos:
        yield "map", partial(outside.explain_map, classifier, photo, request.class_name)
        yield "occlusion", partial(outside.explain_occlusion, classifier, photo, request.class_name)


def _inside_steps(
    registry: Registry, version: Version, request: ReportRequest, remark: Remark
) -> Iterator[Step]:
    if WEIGHTS not in version.manifest.files:
        yield from ((kind, f"needs torch weights, which {version} lacks") for kind in _INSIDE)
        return
    from cnnreg.converters.training.checkpoints import kept_epochs
    from cnnreg.explain import inside
    from cnnreg.explain.crops import sample_crops

    subject, layer = inside.Subject.load(registry, version), request.layer
    subject.layer(layer)
    if request.epochs:
        kept_epochs(request.epochs, version)
    if not request.photos:
        yield from (("activations", _NO_PHOTO), ("deconv", _NO_PHOTO))
    for photo in request.photos:
        yield "activations", partial(inside.explain_activations, subject, photo, layer)
        yield "deconv", partial(inside.explain_deconv, subject, photo, layer)
    yield "filters", partial(inside.explain_filters, subject)
    if request.data is None:
        yield from (
            ("top9", _NO_DATA),
            ("evolution", f"{_NO_DATA} and --keep-epochs"),
            ("responses", _NO_DATA),
        )
        return
    crops = sample_crops(request.data, version, request.limit, remark)
    yield "top9", partial(inside.explain_top9, subject, crops, layer)
    if request.epochs is None:
        yield "evolution", "needs --keep-epochs"
    else:
        yield "evolution", partial(inside.explain_evolution, subject, crops, request.epochs, layer)
    yield "responses", partial(inside.explain_responses, [subject], [crops])
