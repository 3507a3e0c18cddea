import csv
import json
import os
import pty
import re
import subprocess
import termios
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import onnx.reference
import pytest

from cnnreg.errors import ConflictError, UsageError
from cnnreg.service.batch import progress
from cnnreg.service.batch.progress import Progress
from cnnreg.service.batch.sources import Source
from tests.batch.support import assert_same, image, put, rows, score, sources, tar, undisturbed
from tests.photos import PHOTOS
from tests.serving import eventually
from tests.support import CNNREG, cnnreg, json_lines, picture, register_tiny, tiny_graph, tiny_weights

pytestmark = pytest.mark.usefixtures("registry")


def test_the_command_writes_the_records_of_classify(photos):
    put(photos[3], b"not an image")
    put("photos/Thumbs.db", b"")
    done = cnnreg("score", "tiny", "photos", "--output", "out.jsonl", "--tta", "ten-crop", expect=3)
    classified = cnnreg("classify", "tiny", *photos, "--tta", "ten-crop", "--json", expect=3)

    assert_same(rows("out.jsonl"), json_lines(classified.stdout))
    assert "out.jsonl: 60 images, 1 error, 1 other file passed over." in done.stderr
    assert "\r" not in done.stderr


@pytest.mark.slow
def test_score_and_classify_agree_on_real_photos():
    Path("photos.txt").write_text("\n".join(map(str, PHOTOS)))
    score("photos.txt", "out.jsonl")
    classified = cnnreg("classify", "tiny", *PHOTOS, "--json")
    assert len(rows("out.jsonl")) == len(PHOTOS)
    assert_same(rows("out.jsonl"), json_lines(classified.stdout))


def test_a_terminal_gets_a_bar_that_is_redrawn_and_json_stays_on_standard_output(photos):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [*CNNREG, "score", "tiny", "photos", "-o", "out.csv", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, suppress(OSError):  # noqa: PTH123
        while more := file.read(4096):
            shown += more
    assert re.search(rb"\r[^\n]*60 images, 0 errors, [\d,.]+/s", shown)
    assert json.loads(done.stdout)["images"] == 60


def test_the_total_counts_files_and_estimates_shards(photos):
    for shard in range(3):
        put(f"photos/{shard}.tar", tar((f"{number}.png", image(0)) for number in range(10)))
    counted = Progress(scored=30)
    with closing(progress.listed_ahead(Source("photos"), counted)) as files:
        first = next(files)
        eventually(lambda: counted.listed)
        assert [first, *files] == list(Source("photos"))
    assert counted.total is None
    counted.add_shard(10, Path("photos/0.tar").stat().st_size)
    counted.started -= 1000
    assert counted.total == 90
    assert counted.seconds_left == pytest.approx(2000, rel=0.1)


def test_csv_holds_the_same_rows_with_a_column_for_each_rank(photos):
    put(photos[0], b"")
    score(output="out.csv", top=99, probabilities=True)
    with Path("out.csv").open(newline="") as file:
        written = list(csv.DictReader(file))

    assert "label_8" not in written[0]
    assert (written[0]["label_1"], written[0]["error"]) == ("", "the file is empty")
    for line, row in zip(written[1:], undisturbed(top=99, probabilities=True)[1:], strict=True):
        assert (line["source"], line["model"], line["tta"]) == (row["source"], "tiny:1", "center")
        assert [line[f"label_{rank}"] for rank in range(1, 8)] == [each["label"] for each in row["top"]]
        assert float(line["probability_2"]) == pytest.approx(row["top"][1]["probability"], abs=1e-5)
        assert json.loads(line["probabilities"]) == pytest.approx(row["probabilities"], abs=1e-5)


def test_names_and_labels_stay_text_in_a_spreadsheet(registry):
    register_tiny(registry, "sums", labels=("=1+1", "@SUM(A1)", "-2"))
    names = ["\t=x.png", " +x.png", '=a,"b\n.png', "plain-1.png"]
    for name in names:
        put(name, image(0))
    score("*.png", "out.csv", "sums")
    with Path("out.csv").open(newline="") as file:
        written = list(csv.DictReader(file))
    assert [line["source"] for line in written] == [*("'" + name for name in names[:3]), names[3]]
    assert {written[0][f"label_{rank}"] for rank in (1, 2, 3)} == {"'=1+1", "'@SUM(A1)", "'-2"}


@pytest.mark.parametrize("output", ["out.parquet", "out.jsonl"])
def test_probabilities_and_features_are_the_networks(registry, output):
    register_tiny(registry, "keen", default_protocol="adaptive")
    put("p/bad.png", b"")
    put("p/good.png", image(5))
    score("p", output, "keen", probabilities=True, features=True)

    crop = np.asarray(picture(40, 40, 5))[None, 4:36, 4:36]
    reference = onnx.reference.ReferenceEvaluator(tiny_graph(tiny_weights(), False))
    (logits,), (features,) = reference.run(None, {"pixels": crop})
    bad, good = rows(output)
    assert (bad["probabilities"], bad["features"], good["tta"]) == (None, None, "center")
    assert good["probabilities"] == pytest.approx(np.exp(logits) / np.exp(logits).sum(), abs=1e-5)
    assert good["features"] == pytest.approx(features, abs=1e-5)


def test_an_ensemble_is_named_exactly_and_untrained_weights_are_marked(registry, photos):
    register_tiny(registry, "raw", seed=1, kind="untrained")
    score(output="out.jsonl", reference="tiny+raw:1")
    assert {(row["model"], row["untrained"]) for row in rows("out.jsonl")} == {("tiny:1+raw:1", True)}


def test_a_folder_keeps_its_parts_and_is_replaced_whole(photos):
    score(output="out")
    assert Path("out/_SUCCESS").exists()
    assert len(list(Path("out").glob("part-*.parquet"))) > 2
    assert_same(rows("out"), undisturbed())

    Path(photos.pop()).unlink()
    score(output="out", overwrite=True)
    assert sources("out") == photos


@pytest.mark.parametrize("output", ["out.parquet", "out.csv", "out/"])
def test_a_finished_output_is_left_alone(photos, output):
    score(output=output)
    with pytest.raises(ConflictError, match="is finished; pass --update, --retry-errors or --overwrite"):
        score(output=output)
    assert score(output=output, top=1, overwrite=True).scored == 60


def test_files_that_are_not_ours_survive(photos):
    put("mine.csv", b"photos/000/000001.png")
    with pytest.raises(ConflictError, match="no record of a job"):
        score(output="mine.csv", update=True)
    with pytest.raises(UsageError, match="can't be the source"):
        score("mine.csv", "./mine.csv", overwrite=True)
    put("out/part-00000.parquet", b"theirs")
    with pytest.raises(ConflictError, match="holds other files"):
        score(output="out")
    score(output="out", overwrite=True)
    assert Path("out/part-00000.parquet").read_bytes() == b"theirs"
    assert Path("mine.csv").read_bytes() == b"photos/000/000001.png"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "out.xlsx"}, "an output ends in .parquet, .csv, .jsonl"),
        ({"output": "gs://bucket/out.csv"}, "neither a path nor"),
        ({"tta": "eleven-crop"}, "ten-crop"),
        ({"overwrite": True, "update": True}, "can't go with"),
    ],
)
def test_a_mistaken_command_leaves_nothing_behind(photos, options, message):
    with pytest.raises(UsageError, match=message):
        score(**options)
    assert list(Path().iterdir()) == [Path("photos")]


def test_a_dash_does_not_become_a_folder(photos):
    with pytest.raises(UsageError, match="standard output"):
        score(output="-")
    assert not Path("-").exists()
