"""`cnnreg score`: classify many images into one table."""

import sys
from typing import Any

import click
from click.core import ParameterSource

from cnnreg.cli.options import (
    device_option,
    json_option,
    option,
    registry_option,
    scales_option,
    top_option,
    tta_option,
)
from cnnreg.cli.output import SOME_RECORDS_FAILED, print_json, printable, remark


@click.command()
@click.argument("reference", metavar="REF")
@click.argument("source")
@option("--output", "-o", required=True, metavar="FILE", help="A .parquet, .csv or .jsonl file, or a folder.")
@option("--column", metavar="NAME", help="The column of paths in a list, or of images in Parquet.")
@tta_option
@scales_option
@top_option
@option("--probabilities", is_flag=True, help="Add the probability of every class.")
@option("--features", is_flag=True, help="Add the penultimate features.")
@option(
    "--keep", multiple=True, metavar="COLUMN", help="Carry a column of the list into the output. Repeatable."
)
@option("--overwrite", is_flag=True, help="Replace a finished output.")
@option("--update", is_flag=True, help="Score new and changed files, and drop the rows of deleted ones.")
@option("--retry-errors", is_flag=True, help="Score the images that failed again.")
@option("--allow-loss", is_flag=True, help="Let an update drop many good rows, or turn them into errors.")
@option(
    "--max-error-rate",
    type=click.FloatRange(0, 1),
    default=1.0,
    metavar="SHARE",
    help="Stop when more than this share of the images fail, such as 0.01.",
)
@device_option
@option("--ray", metavar="ADDRESS", help="Run on this Ray cluster: auto, or its head's HOST:PORT.")
@registry_option
@json_option
def score(location: str | None, as_json: bool, **arguments: Any) -> None:
    """Classify many images into one table.

    SOURCE is a folder, a quoted glob or brace range, a list of paths or ids, or a tar, zip or Parquet shard.
    It and the output may be on S3. If the job stops for any reason, the same command carries it on.
    --update and --retry-errors take the options that you leave out from the first run.
    """
    from cnnreg.cli.models import open_registry_with
    from cnnreg.service.batch import job
    from cnnreg.service.batch.display import Display, summarize
    from cnnreg.service.batch.planning import ScoreRequest

    if click.get_current_context().get_parameter_source("top") is ParameterSource.DEFAULT:
        del arguments["top"]
    request = ScoreRequest(**arguments)
    registry = open_registry_with(location, request.reference)
    with Display(sys.stderr) as display:
        summary = job.score(request, registry, display)
    if as_json:
        print_json(summary)
    else:
        remark(printable(summarize(summary)))
    if summary.errors or summary.unreadable:
        sys.exit(SOME_RECORDS_FAILED)
