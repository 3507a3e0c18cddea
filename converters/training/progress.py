"""Progress through images: a bar on a terminal, and plain lines in a pipe or a log."""

import sys
from typing import Never

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 10.0


class _Lines(tqdm):  # type: ignore[type-arg]
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:  # else it is clearing the bar
            print(self, file=sys.stderr, flush=True)


def progress_bar(title: str, total: int, *, hidden: bool) -> tqdm[Never]:
    if sys.stderr.isatty():
        return tqdm(desc=title, total=total, unit=" images", leave=False, delay=0.5, disable=hidden)
    return _Lines(
        desc=title,
        total=total,
        leave=False,
        disable=hidden,
        bar_format="{desc}: {n:,} of {total:,} images, {remaining} left{postfix}",
        delay=SECONDS_BETWEEN_LINES,
        mininterval=SECONDS_BETWEEN_LINES,
        miniters=1,
    )
