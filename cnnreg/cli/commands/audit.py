"""`cnnreg audit`: find what is wrong with a data set."""

from pathlib import Path

import click

from cnnreg.cli.options import device_option, json_option, option, registry_option
from cnnreg.cli.output import print_json, print_table, printable, remark
from cnnreg.errors import listing

_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command()
@click.argument("data", type=click.Path(path_type=Path))
@option(
    "--model",
    default="resnet18",
    metavar="REF",
    envvar="CNNREG_AUDIT_MODEL",
    show_envvar=True,
    help="The version whose features judge the images.",
)
@option(
    "--output",
    "-o",
    type=_FILE,
    default="audit.csv",
    metavar="FILE.csv",
    envvar="CNNREG_AUDIT_OUTPUT",
    show_envvar=True,
    help="The table of all images, the most doubtful first.",
)
@option(
    "--report",
    type=_FILE,
    default="audit.html",
    metavar="FILE.html",
    envvar="CNNREG_AUDIT_REPORT",
    show_envvar=True,
    help="The page of thumbnails.",
)
@device_option
@registry_option
@json_option
def audit(
    data: Path, model: str, output: Path, report: Path, device: str, location: str | None, as_json: bool
) -> None:
    """Find likely wrong labels, copies, tiny classes and unreadable files.

    DATA has any layout that `train` reads. It is left as it is.
    """
    from cnnreg.cli.models import open_registry_with
    from cnnreg.pages import check_destination
    from cnnreg.service import auditing
    from cnnreg.service.auditing.report import check_table_destination, write_report, write_table

    check_table_destination(output)
    check_destination(report)
    registry = open_registry_with(location, model)
    found = auditing.audit(registry, model, data, device=device, remark=lambda text: remark(printable(text)))
    write_table(found, output)
    write_report(found, report)
    summary = found.summary
    if as_json:
        print_json(summary)
        return
    click.echo(f"{summary.images:,} images of {len(summary.classes):,} classes, judged by {summary.model}")
    rows = [
        ("Likely wrong labels", summary.wrong_labels, ""),
        ("Images with a copy", summary.copies, ""),
        ("  in another class", summary.copies_across_classes, ""),
        ("  in another split", summary.copies_across_splits, ""),
        (
            "Tiny classes",
            len(summary.tiny_classes),
            listing(summary.tiny_classes, 10) * bool(summary.tiny_classes),
        ),
        ("Unreadable files", summary.unreadable, ""),
    ]
    print_table(("PROBLEM", "COUNT", ""), rows)
    remark(printable(f"Wrote {output} and {report}"))
