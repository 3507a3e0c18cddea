"""Printing what `train`, `evaluate`, `compare` and the gate have measured."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from cnnreg.cli.output import print_json, print_table, printable, remark

if TYPE_CHECKING:
    from cnnreg.service.evaluation import Comparison
    from cnnreg.service.evaluation.metrics import ByClass

_CLASSES = 12  # all are shown up to this many, and otherwise this many of the worst


def with_interval(share: float | None, interval: Sequence[float] | None) -> str:
    return (
        "-"
        if share is None or interval is None
        else f"{share:.2%} ({100 * interval[0]:.1f}-{100 * interval[1]:.1f})"
    )


def class_table(figures: ByClass) -> list[list[str]]:
    """Recall and precision beside the confusion matrix, or else the worst classes. The header is first."""
    whole = len(figures.classes) <= _CLASSES
    shown = figures.classes if whole else figures.worst(_CLASSES)
    if whole:
        header = ["CLASS", *(f"AS {each.index}" for each in shown)]
        cells = [
            [f"{each.index} {each.label}", *map(str, row)]
            for each, row in zip(shown, figures.matrix(), strict=True)
        ]
    else:
        header = [f"WORST {len(shown)} CLASSES", "TAKEN FOR"]
        cells = [
            [each.label, ", ".join(f"{label} ({n})" for label, n in figures.taken_for(each))]
            for each in shown
        ]
    return [
        [header[0], "IMAGES", "RECALL (95% CI)", "PRECISION (95% CI)", *header[1:]],
        *(
            [
                name,
                str(each.images),
                with_interval(each.recall, each.recall_interval),
                with_interval(each.precision, each.precision_interval),
                *answers,
            ]
            for each, (name, *answers) in zip(shown, cells, strict=True)
        ),
    ]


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
