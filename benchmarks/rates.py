"""The steady rate of a `score` job."""

import tempfile
import time
from contextlib import suppress

from cnnreg import Registry
from cnnreg.service.batch.job import Watcher, score
from cnnreg.service.batch.planning import ScoreRequest


class _TimeIsUpError(Exception):
    pass


class _Stopwatch(Watcher):
    """Notes the progress after a warm-up, which starts with the first stored rows, and then stops the job."""

    def __init__(self, seconds, warm_up, probe):
        self._seconds, self._warm_up, self._probe = seconds, warm_up, probe
        self._first, self.marks = None, []

    def advanced(self, progress):
        assert not progress.errors
        now = time.perf_counter()
        self._first = self._first or now
        if now - self._first >= self._warm_up:
            self.marks.append((now, progress.scored, self._probe()))
            if now - self.marks[0][0] >= self._seconds:
                raise _TimeIsUpError


def listed(files, folder, lines=500_000):
    """A list that names the files over and over."""
    for number, file in enumerate(files):
        (folder / f"{number}.jpg").write_bytes(file)
    (folder / "list.txt").write_text("".join(f"{line % len(files)}.jpg\n" for line in range(lines)))
    return folder / "list.txt"


def timed_job(registry, model, tta, source, device, seconds, warm_up=1.0, probe=time.process_time):
    """The seconds, the images and the growth of `probe()` over the steady part of a job."""
    stopwatch = _Stopwatch(seconds, warm_up, probe)
    with tempfile.TemporaryDirectory() as folder, suppress(_TimeIsUpError):
        output = f"{folder}/out.parquet"
        request = ScoreRequest(reference=model, source=str(source), output=output, tta=tta, device=device)
        score(request, Registry(registry), stopwatch)
    return [last - first for first, last in zip(stopwatch.marks[0], stopwatch.marks[-1], strict=True)]


def score_rate(*job):
    seconds, images, _ = timed_job(*job)
    return images / seconds
