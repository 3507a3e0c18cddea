"""What release 0.1 stored must open in every later one. The registry's tables are in tests/registry."""

import csv
import json
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.support import cnnreg, encode, json_lines, picture

SOME_ROWS_FAILED = 3  # photos/corrupt.png
TRAIN = ("train", "lenet5", "data", "--epochs", 2, "--batch-size", 4, "--rate", 0.01)


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Unpacks one of the archives that write.py made into the folder where commands run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CNNREG_REGISTRY", "registry")
    monkeypatch.setenv("CNNREG_DEVICE", "cpu")

    def run(kind):
        with tarfile.open(Path(__file__).parent / f"{kind}.tar.xz") as archive:
            archive.extractall(filter="data")

    return run


def answer(*arguments, **settings):
    (record,) = json_lines(cnnreg(*arguments, "--json", **settings).stdout)
    return record


def score(output, *options):
    return answer("score", "tiny", "photos", "-o", output, "--features", *options, expect=SOME_ROWS_FAILED)


def rows(output):
    if output.endswith(".csv"):
        return list(csv.DictReader(Path(output).read_text("utf-8-sig").splitlines()))
    if output.endswith(".jsonl"):
        return json_lines(Path(output).read_text("utf-8"))
    return pq.read_table(output).to_pylist()


def assert_holds(actual, expected, tolerance=0):
    """A later release may add fields, but not lose or change any."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_holds(actual[key], value, tolerance)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_holds(*pair, tolerance)
    else:
        assert actual == (pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected)


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "out.jsonl", "out/"])
def test_a_finished_output_is_updated_and_keeps_its_rows(unpack, output):
    unpack("scoring")
    before = rows(output)
    Path("photos/z.png").write_bytes(encode(picture()))
    assert_holds(score(output, "--update"), {"images": 40, "errors": 1, "dropped": 0, "scored": 1})
    *kept, added = rows(output)
    assert_holds(kept, before)
    assert added["source"] == "photos/z.png"


def test_a_job_that_stopped_inside_a_shard_resumes(unpack):
    unpack("scoring")
    assert_holds(score("stopped.parquet"), {"images": 39, "errors": 1, "scored": 39 - 19})
    assert_holds(rows("stopped.parquet"), rows("out.parquet"), tolerance=1e-4)


def test_old_rows_gain_the_flat_columns_and_need_no_options(unpack):
    unpack("scoring")
    source = Path("photos").resolve()
    assert answer("score", "tiny", source, "-o", "out/", "--update", expect=SOME_ROWS_FAILED)["scored"] == 0
    score("stopped.parquet")
    for row in rows("out/") + rows("stopped.parquet"):
        best = row["top"][0] if row["top"] else {}
        assert (row["label"], row["probability"]) == (best.get("label"), best.get("probability"))


def test_a_pulled_folder_is_imported_and_answers_as_it_did(unpack):
    unpack("pulled")
    assert cnnreg("import", "pulled").stdout.strip() == "tiny:1"
    expected = json.loads(Path("classified.json").read_bytes())
    assert_holds(answer("classify", "tiny", "photo.png", "--tta", expected["tta"]), expected, tolerance=1e-4)

    cnnreg("pull", "tiny", "again")
    manifest = json.loads(Path("pulled/manifest.json").read_bytes())
    del manifest["fingerprint"], manifest["format"]  # importing sets them
    assert_holds(json.loads(Path("again/manifest.json").read_bytes()), manifest)


@pytest.mark.parametrize("head", ["regressor", "detector"])
def test_a_box_head_finds_the_boxes_that_it_did(unpack, head):
    unpack("boxes")
    expected = json.loads(Path(f"{head}.json").read_bytes())
    found = answer("locate", f"{head}:1", "photo.png")
    assert found["tta"] == head
    for box, old in zip(found["boxes"], expected["boxes"], strict=True):
        assert_holds(box["box"], old.pop("box"), tolerance=1)  # in pixels
        assert_holds(box, old, tolerance=1e-3)


def test_a_training_run_resumes_from_its_checkpoint(unpack):
    unpack("training")
    done = cnnreg(*TRAIN, "--checkpoints", "checkpoints", "--keep-epochs", "epochs")
    assert "Resuming after epoch 1" in done.stderr
    unbroken = json.loads(Path("curves.json").read_bytes())
    for epoch in unbroken:
        del epoch["seconds"]
    assert_holds(answer("show", "lenet5")["manifest"]["details"]["training"]["curves"], unbroken, 1e-4)
    assert sorted(path.stem for path in Path("epochs").glob("epoch-*")) == ["epoch-001", "epoch-002"]
