"""A job's progress for people: a bar on a terminal, and plain lines in a log."""

import time
from typing import Never, Self, TextIO

from tqdm import tqdm

from cnnreg.service.batch.job import JobSummary, Watcher
from cnnreg.service.batch.planning import JobPlan
from cnnreg.service.batch.progress import Progress

_SECONDS_BETWEEN_LINES = 10.0  # without a terminal, where every line stays in a log


class Display(Watcher):
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._printed = stream, float("-inf")
        self._bar: tqdm[Never] | None = None

    def started(self, plan: JobPlan, devices: list[str]) -> None:
        job = plan.job
        action = "Resuming" if plan.resumed else "Revising" if job.update or job.retry_errors else "Scoring"
        untrained = "" if all(version.manifest.trained for version in plan.versions) else " (untrained)"
        model = job.settings.model + untrained
        print(f"{action} with {model}, {job.settings.tta}, on {', '.join(devices)}", file=self._stream)
        for column, name in zip(job.settings.keep, job.settings.kept_names, strict=True):
            if name != column:
                self.remarked(f"Keeping the column {column!r} as {name!r}, as the output has its own")
        if self._stream.isatty():
            self._bar = tqdm(file=self._stream, bar_format="{desc}", leave=False, dynamic_ncols=True)

    def remarked(self, message: str) -> None:
        tqdm.write(message if message.isprintable() else ascii(message), self._stream)

    def advanced(self, progress: Progress) -> None:
        if self._bar is not None:
            if progress.total:
                self._bar.bar_format = "{percentage:3.0f}%|{bar}| {desc}"
                self._bar.total, self._bar.n = max(progress.total, progress.done), progress.done
            self._bar.set_description_str(_status(progress))
        elif time.monotonic() - self._printed >= _SECONDS_BETWEEN_LINES:
            print(_status(progress), file=self._stream, flush=True)
            self._printed = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if kind is KeyboardInterrupt:
            print("Stopped. The same command carries on.", file=self._stream)


def summarize(summary: JobSummary) -> str:
    """Put a finished job's counts into a line for the user."""
    others = f", {_count(summary.passed_over, 'other file')} passed over" * bool(summary.passed_over)
    others += f", {_count(summary.dropped, 'row')} of deleted files dropped" * bool(summary.dropped)
    others += f", old rows kept for {_count(summary.unreadable, 'unreadable file')}" * bool(
        summary.unreadable
    )
    return (
        f"{summary.output}: {_count(summary.images, 'image')}, {_count(summary.errors, 'error')}{others}. "
        f"This run scored {summary.scored:,} in {tqdm.format_interval(summary.seconds)}, "
        f"{summary.scored / summary.seconds:,.1f} a second."
    )


def _status(progress: Progress) -> str:
    total = f" of {max(progress.total, progress.done):,}" if progress.total else ""
    left = "" if progress.seconds_left is None else f", {tqdm.format_interval(progress.seconds_left)} left"
    errors = _count(progress.all_errors, "error")
    return f"{progress.done:,}{total} images, {errors}, {progress.rate:,.1f}/s{left}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
