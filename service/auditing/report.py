"""An audit as a table of all images, and as a page that shows the worst of them."""

from collections import defaultdict
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from cnnreg.datasets.samples import as_text
from cnnreg.errors import ConflictError, NotFoundError, UsageError
from cnnreg.pages import thumbnail_uri, write_page
from cnnreg.service.auditing.findings import ACROSS_CLASSES, ACROSS_SPLITS, WRONG_LABEL, Audit, Finding
from cnnreg.service.batch.formats import inert

_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("source", "class", "split", "problems"), pa.string()),
        "label_probability": pa.float32(),
        "suggested_class": pa.string(),
        "suggested_probability": pa.float32(),
        "copy_group": pa.int32(),
        "error": pa.string(),
    }
)
_HEADER = ",".join(f'"{name}"' for name in _SCHEMA.names).encode()
_LABELS_SHOWN, _GROUPS_SHOWN, _COPIES_SHOWN, _ROWS_SHOWN = 96, 40, 6, 100


def check_table_destination(path: Path) -> None:
    """Refuse before the work, and never replace a table that may be the data's own."""
    if path.suffix.lower() != ".csv":
        raise UsageError(f"an audit's table is a CSV, so its name ends in .csv, unlike {path}")
    if not path.parent.is_dir():
        raise NotFoundError(f"there is no folder {path.parent} to write the table in")
    if path.exists():
        with path.open("rb") as file:
            if file.readline(len(_HEADER) + 1).strip() not in (b"", _HEADER):
                raise ConflictError(f"{path} exists, and is not as an audit left it; name another --output")


def write_table(audit: Audit, path: Path) -> None:
    rows = [
        (
            *(
                as_text(each.sample.source),
                each.label,
                each.sample.split or None,
                "; ".join(each.problems) or None,
            ),
            *(
                each.label_probability,
                each.suggested_class,
                each.suggested_probability,
                each.copy_group,
                each.error,
            ),
        )
        for each in audit.findings
    ]
    columns = [
        inert(pa.array(column, kind))
        for column, kind in zip(zip(*rows, strict=True), _SCHEMA.types, strict=True)
    ]
    with path.open("wb") as file:
        pyarrow.csv.write_csv(pa.table(columns, schema=_SCHEMA), file)


def write_report(audit: Audit, path: Path) -> None:
    summary, groups = audit.summary, defaultdict(list)
    for each in audit.findings:
        if each.copy_group:
            groups[each.copy_group].append(each)
    worst_first = sorted(
        groups.values(),
        key=lambda group: [kind not in group[0].problems for kind in (ACROSS_CLASSES, ACROSS_SPLITS)],
    )
    smallest_first = sorted(summary.classes.items(), key=lambda item: sum(item[1].values()))
    write_page(
        path,
        Path(__file__).with_name("report.html"),
        summary=summary,
        wrong=[each for each in audit.findings if WRONG_LABEL in each.problems][:_LABELS_SHOWN],
        groups=worst_first[:_GROUPS_SHOWN],
        group_count=len(groups),
        copies_shown=_COPIES_SHOWN,
        classes=smallest_first[:_ROWS_SHOWN],
        splits=[
            split
            for split in ("train", "val", "test")
            if any(split in each for each in summary.classes.values())
        ],
        unreadable=[each for each in audit.findings if each.error][:_ROWS_SHOWN],
        thumbnail=lambda each: thumbnail_uri(each.sample.read()),
        name=_short_name,
    )


def _short_name(finding: Finding) -> str:
    """A page gets passed on, so it names no folders above the file's own."""
    return as_text("/".join(finding.sample.source.split("/")[-2:]))
