"""`cnnreg evaluate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cnnreg.cli.boxes import evaluate_boxes, refuse_with_boxes
from cnnreg.cli.figures import print_classes, print_majority, report_option, with_interval
from cnnreg.cli.options import device_option, json_option, option, registry_option, scales_option
from cnnreg.cli.output import SOME_RECORDS_FAILED, print_json, print_table, printable, remark
from cnnreg.errors import CnnregError

if TYPE_CHECKING:
    from cnnreg.service.evaluation import Result


@click.command()
@click.argument("reference", metavar="REF")
@click.argument("data", type=click.Path(path_type=Path))
@option(
    "--tta",
    multiple=True,
    metavar="PROTOCOL",
    help="A protocol to set against center; repeat for more.  [default: the version's own]",
)
@option(
    "--unfamiliar",
    type=click.Path(path_type=Path),
    metavar="IMAGES",
    help="Images of none of the classes, to measure how many are flagged. DATA's class _none counts too.",
)
@option("--boxes", is_flag=True, help="DATA is a CSV of boxes: measure `locate` by its error and mAP.")
@scales_option
@report_option
@device_option
@registry_option
@json_option
def evaluate(
    reference: str,
    data: Path,
    tta: tuple[str, ...],
    unfamiliar: Path | None,
    boxes: bool,
    scales: tuple[int, ...],
    report: Path | None,
    device: str,
    location: str | None,
    as_json: bool,
) -> int:
    """Measure a model on labelled images: by protocol, by class, and how far to trust its probabilities.

    DATA is a folder of class folders, a CSV of file and class, or any layout that `train` reads; of divided
    data, the test part. Images that the version was trained on are left out. `show` lists the results.
    """
    if boxes:
        refuse_with_boxes({"--tta": tta, "--report": report, "--unfamiliar": unfamiliar})
        return evaluate_boxes(reference, data, scales, device, location, as_json)

    import msgspec

    from cnnreg.pages import check_destination
    from cnnreg.registry import Registry
    from cnnreg.service.evaluation import evaluate

    if report:
        check_destination(report)
    registry = Registry(location)
    evaluation = evaluate(
        registry,
        reference,
        data,
        tta,
        scales=scales,
        no_class=unfamiliar,
        device=device,
        remark=lambda m: remark(printable(m)),
    )
    results = evaluation.results
    if as_json:
        for result in results:
            print_json(result)
    else:
        _print_protocols(results)
        _print_details(evaluation.best[0])
    if len(evaluation.versions) == 1:  # an ensemble's figures are no member's
        try:
            for result in results:
                registry.attach(evaluation.versions[0], "evaluation", msgspec.structs.asdict(result))
        except (CnnregError, OSError) as error:
            remark(f"Warning: the results were not attached to the version: {error}")
    if report:
        from cnnreg.service.evaluation.report import write_report

        write_report(evaluation, report)
    return SOME_RECORDS_FAILED if results[0].unreadable else 0


def _print_protocols(results: Sequence[Result]) -> None:
    baseline = results[0]
    click.echo(
        printable(f"{baseline.model} on {baseline.data}: {baseline.images} images, on {baseline.device}")
    )
    rows = (
        (
            result.tta,
            with_interval(result.top1, result.top1_interval),
            with_interval(result.balanced_accuracy, result.balanced_interval),
            with_interval(result.top5, result.top5_interval),
            f"{result.views:.1f}",
            f"{result.images_per_second:.1f}",
            *(("-",) * 3 if result is baseline else (result.fixed, result.broke, f"{result.p_value:.2g}")),
        )
        for result in results
    )
    accuracies = (f"{name} (95% CI)" for name in ("TOP-1", "BALANCED", "TOP-5"))
    print_table(("PROTOCOL", *accuracies, "VIEWS", "IMAGES/S", "FIXED", "BROKE", "P"), rows)
    print_majority(baseline)


def _print_details(result: Result) -> None:
    click.echo(f"\nUnder {result.tta}:")
    print_classes(result)
    click.echo(f"\nThe calibration error is {100 * result.calibration_error:.1f} points.")
    accepted = (
        (f"{row.threshold:.2f}", f"{row.coverage:.1%}", with_interval(row.accuracy, row.accuracy_interval))
        for row in result.coverage
    )
    print_table(("THRESHOLD", "COVERAGE", "ACCURACY (95% CI)"), accepted)
    if result.unfamiliar is not None:
        others = result.no_class
        also = f", and {others.unfamiliar:.1%} of {others.images} images of no class" if others else ""
        click.echo(f"\nFlagged as unfamiliar: {result.unfamiliar:.1%} of these images{also}.")
