"""Printing what `train`, `evaluate`, `compare` and the gate have measured."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cnnreg.cli.options import option
from cnnreg.cli.output import print_json, print_table, printable, remark
from cnnreg.errors import listing

if TYPE_CHECKING:
    from cnnreg.service.evaluation import Comparison
    from cnnreg.service.evaluation.metrics import ByClass, ClassFigures

_CLASSES = 12  # all are shown up to this many, and otherwise this many of the worst

report_option = option(
    "--report",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE.html",
    help="Also write a page with the figures and the images behind them.",
)


def with_interval(share: float | None, interval: Sequence[float] | None) -> str:
    return (
        "-"
        if share is None or interval is None
        else f"{share:.2%} ({100 * interval[0]:.1f}-{100 * interval[1]:.1f})"
    )


def print_classes(figures: ByClass) -> None:
    """Recall and precision beside the confusion matrix, or else for the worst classes."""
    header = ["IMAGES", "RECALL (95% CI)", "PRECISION (95% CI)"]
    if len(figures.classes) <= _CLASSES:
        counts = zip(figures.classes, figures.matrix(), strict=True)
        print_table(
            ["CLASS", *header, *(f"AS #{each.index}" for each in figures.classes)],
            ([f"#{each.index} {each.label}", *_class_cells(each), *row] for each, row in counts),
        )
    else:
        print_table(
            [f"WORST {_CLASSES} CLASSES", *header, "TAKEN FOR"],
            (
                [
                    each.label,
                    *_class_cells(each),
                    ", ".join(f"{name} ({n})" for name, n in figures.taken_for(each)),
                ]
                for each in figures.worst(_CLASSES)
            ),
        )


def _class_cells(each: ClassFigures) -> list[object]:
    recall, precision = (each.recall, each.recall_interval), (each.precision, each.precision_interval)
    return [each.images, with_interval(*recall), with_interval(*precision)]


def print_majority(figures: ByClass) -> None:
    click.echo(f"Always answering the commonest class would give a top-1 of {figures.majority:.2%}.")


def print_training(record: Mapping[str, Any], labels: Sequence[str]) -> None:
    """From a manifest's `details.training`."""
    import msgspec

    from cnnreg.service.evaluation.metrics import FEW_IMAGES, ByClass

    figures, count, crossed = (
        msgspec.convert(record, ByClass),
        record["measured_on"],
        record["cross_validated"],
    )
    print_classes(figures)
    click.echo(
        f"Expect {with_interval(record['accuracy'], record['accuracy_interval'])} right, and a balanced "
        f"accuracy of {with_interval(figures.balanced_accuracy, figures.balanced_interval)}, going by "
        f"{count - crossed} held-out images{f' and {crossed} more by cross-validation' if crossed else ''}."
    )
    print_majority(figures)
    sizes = {each.index: each.images for each in figures.classes if each.images}
    if few := [repr(label) for index, label in enumerate(labels) if sizes.get(index, 0) < FEW_IMAGES]:
        remark(printable(f"Warning: too few images to tell how well it knows {listing(few, 5)}"))
    if figures.balanced_interval[0] <= 1 / len(sizes):
        remark("Warning: these figures don't show that it does better than chance")


def print_comparison(found: Comparison, as_json: bool) -> None:
    """The figures and the warnings. What to do about a refusal is the caller's business."""
    if as_json:
        print_json(found)
    else:
        _print_pair(found)
    for warning in found.warnings:
        remark(printable(f"Warning: {warning}"))


def _print_pair(found: Comparison) -> None:
    versions = [
        ("current", found.current, f"{found.current_top1:.2%}", f"{found.current_balanced_accuracy:.2%}"),
        (
            "candidate",
            found.candidate,
            f"{found.candidate_top1:.2%}",
            f"{found.candidate_balanced_accuracy:.2%}",
        ),
    ]
    print_table(("", "VERSION", "TOP-1", "BALANCED"), versions)
    low, high = (100 * end for end in found.gain_interval)
    click.echo(
        f"Of {found.images} images under {found.tta}, the candidate fixed {found.fixed} "
        f"and broke {found.broke} (p = {found.p_value:.2g}): a gain of {low:+.1f} to {high:+.1f} points.\n"
    )
    title = "CLASS" if len(found.classes) <= _CLASSES else f"WORST {_CLASSES} CLASSES"
    rows = (
        (
            each.label,
            each.images,
            *(f"{right / each.images:.1%}" for right in (each.current_right, each.candidate_right)),
            each.fixed,
            each.broke,
            "LOST" * each.lost,
        )
        for each in found.worst(_CLASSES)
    )
    print_table((title, "IMAGES", "CURRENT RECALL", "CANDIDATE RECALL", "FIXED", "BROKE", ""), rows)
