"""What makes scores easy to use: flat and kept columns, short updates, and the examples in the docs."""

import csv
import json
import os
import pickle
import re
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from cnnreg.errors import ConflictError, NotFoundError, UsageError
from cnnreg.registry import Registry
from cnnreg.service.batch import job
from tests.batch.support import (
    assert_same,
    fill,
    image,
    interrupt,
    put,
    rows,
    score,
    sources,
    tar,
    undisturbed,
)
from tests.inference.test_preprocessing import register_echo
from tests.support import cnnreg

pytestmark = pytest.mark.usefixtures("registry")


def write_list(*lines):
    Path("list.csv").write_text("\n".join(["file,id,label", *lines]))


@pytest.mark.parametrize("output", ["out.parquet", "out/"])
def test_parquet_has_the_top_class_in_flat_columns(photos, output):
    put(photos[0], b"")
    score(output=output)
    failed, *others = rows(output)
    assert (failed["label"], failed["probability"]) == (None, None)
    for row in others:
        assert (row["label"], row["probability"]) == (row["top"][0]["label"], row["top"][0]["probability"])
        assert row["unfamiliar"] is None


def test_every_format_says_which_images_are_unfamiliar(registry):
    register_echo(registry)
    put("p/bad.png", b"")
    for colour in ("blue", "red"):
        Image.new("RGB", (40, 40), colour).save(f"p/{colour}.png")
    for output in ("out.parquet", "out.jsonl", "out.csv"):
        score("p", output, "echo")
    assert [row["unfamiliar"] for row in rows()] == [None, False, True]
    assert [row.get("unfamiliar", "absent") for row in rows("out.jsonl")] == ["absent", "absent", True]
    written = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert [row["unfamiliar"] for row in written] == ["", "false", "true"]


def test_kept_columns_follow_their_rows_through_an_update():
    a, b, c = fill("p", 3)
    write_list(f"{a},007,ant", f"{b},8,=bee", f"{a},9,again", "gone.png,10")
    for output in ("out.parquet", "out.jsonl", "out.csv"):
        score("list.csv", output, keep=("id", "label"))
    expected = [("007", "ant"), ("8", "=bee"), ("9", "again"), ("10", "")]
    for output in ("out.parquet", "out.jsonl"):
        assert [(row["id"], row["source_label"]) for row in rows(output)] == expected
    assert [row["source_label"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())][
        1
    ] == "'=bee"

    score("list.csv", retry_errors=True)
    assert [(row["id"], row["source_label"]) for row in rows()] == expected
    write_list(f"{a},1,mended", f"{c},2,cow", f"{a},3,again")
    assert score("list.csv", update=True).scored == 1
    assert [(row["id"], row["source_label"]) for row in rows()] == [
        ("1", "mended"),
        ("2", "cow"),
        ("3", "again"),
    ]


def test_parquet_shards_have_columns_to_keep_and_folders_have_none(photos):
    features = {"info": {"features": {"label": {"names": ["ant", "bee"], "_type": "ClassLabel"}}}}
    table = pa.table({"image": [{"bytes": image(n), "path": None} for n in (0, 1)], "label": [1, 0]})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(features)}), "in.parquet")
    score("in.parquet", keep=("label",))
    assert [row["source_label"] for row in rows()] == ["bee", "ant"]
    with pytest.raises(UsageError, match="has no column 'age'"):
        score("in.parquet", "other.parquet", keep=("age",))
    with pytest.raises(UsageError, match="--keep needs a list"):
        score("photos", "other.parquet", keep=("label",))


def test_an_update_takes_its_options_from_the_first_run(photos):
    options = {"tta": "ten-crop", "top": 2, "features": True}
    score(**options)
    put("photos/new.png", image(200))
    done = cnnreg("score", "tiny", "photos", "-o", "out.parquet", "--update", "--json")
    assert json.loads(done.stdout)["scored"] == 1
    assert_same(rows(), undisturbed(**options), "features")
    with pytest.raises(ConflictError, match="--top 2, not 5"):
        score(update=True, top=5)


@pytest.mark.parametrize("pattern", ["", "/*/*.png"])
def test_the_same_folder_by_another_path(photos, pattern):
    interrupt("photos" + pattern)
    Path("link").symlink_to("photos")
    assert score("link" + pattern).scored <= 40
    put(new := "photos/000/new.png", image(200))
    assert score(str(Path("photos").resolve()) + pattern, update=True).scored == 1
    Path("photos").rename("moved")
    assert score("moved" + pattern, update=True).scored == 0
    assert sources() == [*photos, new]

    for name in fill("other", 60):
        os.utime(name, (0, 0))
    with pytest.raises(ConflictError, match="source photos"):
        score("other" + pattern, update=True)


def test_a_job_keeps_the_thresholds_that_it_began_with(photos, monkeypatch):
    class Spy(job.Watcher):
        def started(self, plan, devices):
            seen.append(plan.versions[0].thresholds)

    def tuned(registry, reference):
        return replace(
            found := route(registry, reference), stable=replace(found.stable, thresholds=thresholds)
        )

    seen, route, thresholds = [], Registry.route, {"adaptive": 0.25}
    monkeypatch.setattr(Registry, "route", tuned)
    score(tta="adaptive")
    thresholds = {"adaptive": 0.75}
    score(update=True, watcher=Spy())
    score(tta="adaptive", overwrite=True, watcher=Spy())
    assert seen == [{"adaptive": 0.25}, {"adaptive": 0.75}]


def test_a_competitions_ids_find_the_test_images():
    for number in (1, 2):
        put(f"c/train/{number}.png", image(number))
        put(f"c/test/{number}.png", image(10 + number))
    Path("c/sample_submission.csv").write_text("id,label\n2,cat\n1,cat\n3,cat\n")
    score("c/sample_submission.csv")
    assert sources() == ["2", "1", "3"]
    assert_same(rows()[1::-1], undisturbed("c/test"), "source")
    assert rows()[2]["error"]


@pytest.mark.parametrize(("column", "folders"), [("split", ("train", "test")), ("label", ("cat", "dog"))])
def test_a_rows_split_or_class_tells_namesakes_apart(column, folders):
    cells = [*((number, folders[0]) for number in range(5)), (0, folders[1])]
    files = [f"c/{folder}/{number}.png" for number, folder in cells]
    for seed, file in enumerate(files):
        put(file, image(seed))
    Path("c/all.csv").write_text(f"file,{column}\n" + "".join(f"{n}.png,{cell}\n" for n, cell in cells))
    Path("paths.txt").write_text("\n".join(files))
    score("c/all.csv")
    assert_same(rows(), undisturbed("paths.txt"), "source")


def test_a_list_is_not_the_folder_that_holds_its_images():
    fill("p", 3)
    Path("p/list.txt").write_text("\n".join(str(path.relative_to("p")) for path in Path("p").rglob("*.png")))
    score("p/list.txt")
    with pytest.raises(ConflictError, match=r"source p/list\.txt"):
        score("p", update=True)


def test_brace_ranges_and_arrays():
    for number in range(8, 12):
        put(f"s/{number:02}.tar", tar([("a.png", image(number)), ("a.cls", b"0")]))
    score("s/{09..10}.tar")
    assert sources() == ["s/09.tar::a.png", "s/10.tar::a.png"]
    with pytest.raises(NotFoundError, match=r"12\.tar, which does not exist"):
        score("s/{09..12}.tar", "other.parquet")

    put("cifar/test_batch", pickle.dumps({"data": np.zeros((2, 3072), np.uint8), "labels": [0, 1]}))
    assert score("cifar", overwrite=True).errors == 0
    assert sources() == ["cifar/test_batch::0", "cifar/test_batch::1"]


def test_the_examples_in_the_docs():
    names = ["photos/cat.jpg", *fill("photos", 12), "photos/copy.jpg"]
    for name in (names[0], names[-1]):
        put(name, image(200))
    Path("photos.csv").write_text("file,label\n" + "".join(f"{name},ant\n" for name in [*names, "gone.jpg"]))
    page = (Path(__file__).parents[2] / "docs/scoring.md").read_text().partition("## Using the scores")[2]
    command, python, classes, similar = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:4]
    cnnreg(*command.replace("resnet50", "tiny").split()[1:], expect=3)

    exec(python, found := {})
    assert found["accuracy"] == np.mean(
        [row["top"][0]["label"] == "ant" for row in rows("scores.parquet")[:-1]]
    )
    assert found["doubtful"].probability.is_monotonic_increasing
    assert set(found["similar"].source[:2]) == {names[0], names[-1]}
    assert sum(images for _, images, _ in duckdb.sql(classes).fetchall()) == len(names)
    ranked = duckdb.sql(similar.replace("2048", str(found["features"].shape[1]))).fetchall()
    assert {source for source, *_ in ranked[:2]} == {names[0], names[-1]}
    assert [similarity for *_, similarity in ranked] == pytest.approx(
        list(found["similar"].similarity), abs=1e-5
    )
