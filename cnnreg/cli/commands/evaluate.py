"""`cnnreg evaluate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cnnreg.cli.boxes import evaluate_boxes, refuse_with_boxes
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
@option("--boxes", is_flag=True, help="DATA is a CSV of boxes: measure `locate` by its error and mAP.")
@scales_option
@option(
    "--report",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    metavar="FILE.html",
    help="Also write a page with a chart, the commonest confusions and the worst mistakes.",
)
@device_option
@registry_option
@json_option
def evaluate(
    reference: str,
    data: Path,
    tta: tuple[str, ...],
    boxes: bool,
    scales: tuple[int, ...],
    report: Path | None,
    device: str,
    location: str | None,
    as_json: bool,
) -> int:
    """Measure the accuracy and cost of protocols on labelled images.

    DATA is a folder of class folders, a CSV of file and class, or a folder of IDX files; of divided
    data, the test part. Images that the version was trained on are left out. `show` lists the results.
    """
    if boxes:
        refuse_with_boxes({"--tta": tta, "--report": report})
        return evaluate_boxes(reference, data, scales, device, location, as_json)

    import msgspec

    from cnnreg.pages import check_destination
    from cnnreg.registry import Registry
    from cnnreg.service.evaluation import evaluate

    if report:
        check_destination(report)
    registry = Registry(location)
    evaluation = evaluate(
        registry, reference, data, tta, scales=scales, device=device, remark=lambda m: remark(printable(m))
    )
    results = evaluation.results
    if as_json:
        for result in results:
            print_json(result)
    else:
        _print_results(results)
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


def _print_results(results: Sequence[Result]) -> None:
    baseline = results[0]
    click.echo(
        printable(f"{baseline.model} on {baseline.data}: {baseline.images} images, on {baseline.device}")
    )
    rows = (
        (
            result.tta,
            _accuracy(result.top1, *result.top1_interval),
            _accuracy(result.top5, *result.top5_interval),
            f"{result.views:.1f}",
            f"{result.images_per_second:.1f}",
            *(("-",) * 3 if result is baseline else (result.fixed, result.broke, f"{result.p_value:.2g}")),
        )
        for result in results
    )
    print_table(
        ("PROTOCOL", "TOP-1 (95% CI)", "TOP-5 (95% CI)", "VIEWS", "IMAGES/S", "FIXED", "BROKE", "P"), rows
    )


def _accuracy(share: float, low: float, high: float) -> str:
    return f"{share:.2%} ({100 * low:.1f}-{100 * high:.1f})"
