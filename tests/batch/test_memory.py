"""What a job holds in memory is bounded in bytes."""

import os
import tracemalloc
from pathlib import Path

import pytest

from cnnreg.service.batch import reading, scorer, units
from cnnreg.service.batch.sources import Source
from tests.batch.support import fill, rows, score
from tests.support import register_tiny

pytestmark = pytest.mark.usefixtures("registry")


@pytest.mark.parametrize("source", ["photos", "list.txt"])
def test_large_files_are_not_read_far_ahead(source, monkeypatch):
    monkeypatch.setattr(units, "TYPICAL_FILES", 4096)
    names = fill("photos", 40)
    for name in names[10:]:
        os.truncate(name, 60_000_000)
    Path("list.txt").write_text("\n".join(names))
    tracemalloc.start()
    try:
        chunks = reading.read(units.cut(map(units.Wanted, Source(source))), None, (), 64)
        lengths = [len(content) for chunk in chunks for content in chunk.contents]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert lengths == [Path(name).stat().st_size for name in names]
    assert peak < 600_000_000


def test_wide_rows_make_short_parts(registry, monkeypatch):
    monkeypatch.setattr(units, "TYPICAL_FILES", 4096)
    monkeypatch.setattr(scorer, "FIRST_PART_SECONDS", 1000)
    monkeypatch.setattr(scorer, "PART_SECONDS", 1000)
    register_tiny(registry, "wide", labels=tuple(map(str, range(10_000))))
    fill("photos", 800)
    score(reference="wide", output="out/", probabilities=True)
    counts = [len(rows(str(path), columns=["source"])) for path in Path("out").glob("part-*")]
    assert sum(counts) == 800
    assert max(counts) < 400
