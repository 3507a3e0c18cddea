"""Results go to standard output, remarks to standard error."""

from collections.abc import Iterable, Sequence

import click

SOME_RECORDS_FAILED = 3


def print_json(result: object) -> None:
    import msgspec

    click.echo(msgspec.json.encode(result))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    click.echo("\n".join("  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines))


def plain_fields(value: object) -> str:
    """A result's text and numbers, on one line; `--json` has the nested fields too."""
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(
        f"{key} {item:.4g}" if isinstance(item, float) else f"{key} {item}"
        for key, item in value.items()
        if isinstance(item, str | int | float)
    )


def remark(message: str) -> None:
    click.echo(message, err=True)


def printable(text: str) -> str:
    """Escape control characters, so that a file name or label can't drive the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
