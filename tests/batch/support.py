"""Sources to score, and ways to read and compare outputs."""

import functools
import glob
import io
import json
import subprocess
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from cnnreg.registry import Registry
from cnnreg.service.batch import job
from cnnreg.service.batch.planning import ScoreRequest
from tests.support import CNNREG, encode, picture


@functools.cache
def image(seed):
    return encode(picture(40, 40, seed))


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)


def fill(folder, count):
    """Neighbours differ, so a row with another's scores shows."""
    names = [f"{folder}/{number // 1000:03}/{number:06}.png" for number in range(count)]
    for number, name in enumerate(names):
        put(name, image(number % 101))
    return names


def tar(members, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def score(source="photos", output="out.parquet", reference="tiny", watcher=None, **options):
    request = ScoreRequest(reference=reference, source=source, output=output, **{"device": "cpu", **options})
    return job.score(request, Registry(), watcher)


class Stop(job.Watcher):
    """Presses Ctrl-C once this many images are scored."""

    def __init__(self, after):
        self.after = after

    def advanced(self, progress):
        if progress.scored >= self.after:
            raise KeyboardInterrupt


def interrupt(*arguments, after=20, **options):
    with pytest.raises(KeyboardInterrupt):
        score(*arguments, watcher=Stop(after), **options)


def start(*arguments, **settings):
    return subprocess.Popen([*CNNREG, "score", *arguments], stderr=subprocess.PIPE, text=True, **settings)


def parts():
    """Not Path.glob, which raises if a running job removes a folder under it."""
    return sorted(map(Path, glob.glob("*cnnreg/work/*/*.part", include_hidden=True)))  # noqa: PTH207


def rows(output="out.parquet", **options):
    if output.endswith(".jsonl"):
        return [json.loads(line) for line in Path(output).read_bytes().splitlines()]
    return pq.read_table(output, **options).to_pylist()


def sources(output="out.parquet"):
    return [row["source"] for row in rows(output)]


def assert_same(actual, expected, *ignored):
    """Row for row, but for the rounding that depends on what shared a batch."""

    def exact(table):
        return [
            {key: value for key, value in row.items() if key not in (*ignored, "probability")}
            | {"top": [(each["index"], each["label"]) for each in row["top"]]}
            for row in table
        ]

    def probabilities(table):
        return [each["probability"] for row in table for each in row["top"]]

    assert expected
    assert exact(actual) == exact(expected)
    assert probabilities(actual) == pytest.approx(probabilities(expected), abs=1e-5)


def undisturbed(source="photos", suffix=".parquet", **options):
    score(source, "undisturbed" + suffix, overwrite=True, **options)
    return rows("undisturbed" + suffix)
