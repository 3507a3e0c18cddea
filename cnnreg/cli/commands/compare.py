"""`cnnreg compare`."""

from pathlib import Path

import click

from cnnreg.cli.figures import print_comparison, report_option
from cnnreg.cli.options import device_option, json_option, option, registry_option
from cnnreg.cli.output import SOME_RECORDS_FAILED, printable, remark


@click.command()
@click.argument("current", metavar="A")
@click.argument("candidate", metavar="B")
@click.argument("data", type=click.Path(path_type=Path))
@option("--tta", default="center", metavar="PROTOCOL", help="The test-time protocol of both.")
@report_option
@device_option
@registry_option
@json_option
def compare(
    current: str,
    candidate: str,
    data: Path,
    tta: str,
    report: Path | None,
    device: str,
    location: str | None,
    as_json: bool,
) -> int:
    """Compare two versions on the same labelled images, overall and by class.

    A is the current version and B the candidate. It says whether `alias --gate DATA` would let B replace
    A, and moves nothing. Images that either was trained on are left out. The report shows the images on
    which they differ.

    \b
    cnnreg compare birds@prod birds:4 holdout/ --report differences.html
    """
    from cnnreg.pages import check_destination
    from cnnreg.registry import Registry
    from cnnreg.service.evaluation import gate
    from cnnreg.service.requests.ensemble import one_model

    if report:
        check_destination(report)
    registry = Registry(location)
    old, new = (registry.resolve(one_model(each, "be compared")) for each in (current, candidate))
    pairing = gate.pair(registry, new, old, data, tta, device, lambda message: remark(printable(message)))
    found = gate.decide(pairing)
    print_comparison(found, as_json)
    if not as_json:
        verdict = f"would refuse it: {found.refusal}" if found.refusal else f"would let {new} replace {old}"
        click.echo("\n" + printable(f"The gate {verdict}."))
    if report:
        from cnnreg.service.evaluation.report import write_comparison

        write_comparison(pairing, found, report)
    return SOME_RECORDS_FAILED if found.unreadable else 0
