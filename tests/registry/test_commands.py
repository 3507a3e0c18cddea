"""The commands, in process; the last test runs the real program."""

import hashlib
import json

import numpy as np
import onnxruntime
import pytest
from msgspec.structs import replace

from cnnreg.errors import ConflictError, IntegrityError, NotFoundError, UsageError
from cnnreg.registry import aliases, history
from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service import evaluation
from tests.registry.support import MANIFEST, add, damage, run
from tests.support import LABELS, cnnreg, json_lines, picture, register_tiny


def test_list_marks_aliases_canaries_and_untrained_versions(registry):
    assert "cnnreg export" in run("list").stderr
    assert run("list", "--json").stdout == ""
    for kind in ("published", "trained", "untrained"):
        register_tiny(registry, kind=kind)
    run("alias", "tiny@prod", 1)
    run("alias", "tiny@prod", "tiny:2", "--share", "10%")

    _, first, second, third = run("list").stdout.splitlines()
    assert (first.split()[:3], first.split()[-1]) == (["tiny:1", "onnx", "published"], "prod")
    assert second.endswith("prod (10% canary)")
    assert "UNTRAINED" in third
    assert "UNTRAINED" in run("show", "tiny:3").stdout
    assert [(row["number"], row["trained"]) for row in json_lines(run("list", "tiny", "--json").stdout)] == [
        (1, True),
        (2, True),
        (3, False),
    ]
    run("list", "tinny", raises=NotFoundError, match="the models are: tiny")


def test_show_describes_a_version_and_keeps_its_labels_as_text(registry):
    version = register_tiny(registry, labels=("\x1b[2Jant", "bee"))
    registry.attach(version, "evaluation", {"tta": "center", "top1": 0.75, "top1_interval": [0.7, 0.8]})
    text = run("show", "tiny").stdout
    assert "top-1 75.0% (70.0% to 80.0%)" in text
    assert r"\x1b[2Jant, bee" in text
    (shown,) = json_lines(run("show", "tiny", "--json").stdout)
    assert shown["manifest"]["labels"] == ["\x1b[2Jant", "bee"]
    assert shown["attachments"][0]["result"]["top1_interval"] == [0.7, 0.8]


def test_show_says_how_an_image_is_fitted(registry):
    squashed = replace(
        MANIFEST.preprocessing, resize_width=16, crop_width=12, fit="squash", interpolation="bicubic"
    )
    add(registry)
    add(registry, preprocessing=replace(squashed, colours="stored"))
    assert "short side 8, crop 8, bilinear\n" in run("show", "model:1").stdout
    assert "squash to 16×8, crop 12×8, bicubic, colours as stored" in run("show", "model:2").stdout


def test_pull_writes_a_model_that_stands_alone(registry, tmp_path):
    register_tiny(registry)
    folder = tmp_path / "new" / "pulled"
    for _ in range(2):
        run("pull", "tiny", folder)
    assert {path.name for path in folder.iterdir()} == {CLASSIFIER, "convolutional.onnx", "manifest.json"}
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["name"], manifest["number"], manifest["labels"]) == ("tiny", 1, list(LABELS))
    for filename, blob in manifest["files"].items():
        assert hashlib.sha256((folder / filename).read_bytes()).hexdigest() == blob["sha256"]


def test_pull_replaces_other_files_only_by_force_and_never_with_damaged_ones(registry, tmp_path):
    register_tiny(registry)
    second = register_tiny(registry, seed=1, convolutional=False)
    folder = tmp_path / "pulled"
    run("pull", "tiny:1", folder)
    (folder / "notes.txt").write_text("mine")

    def contents():
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    before = contents()
    run("pull", "tiny:2", folder, raises=ConflictError, match="--force")
    run("pull", "tiny:2", folder / "notes.txt", raises=UsageError)
    assert contents() == before
    run("pull", "tiny:2", folder, "--force")
    after = contents()
    assert set(after) == {CLASSIFIER, "manifest.json", "notes.txt"}
    assert after[CLASSIFIER] == registry.file(second, CLASSIFIER).read_bytes()

    damage(registry, registry.resolve("tiny:1"), b"altered")
    run("pull", "tiny:1", folder, "--force", raises=IntegrityError)
    assert contents() == after


def test_a_release_from_canary_to_rollback(registry):
    add(registry)
    add(registry)
    assert run("alias", "model@prod", 1, "--expect", "none").stdout == "model@prod → model:1\n"
    assert json_lines(run("alias", "model@prod", 2, "--share", 5, "--json").stdout) == [
        {
            "alias": "model@prod",
            "model": "model:1",
            "canary": "model:2",
            "share": 5,
            "shadow": None,
            "default_tta": None,
        }
    ]
    assert "5% of images to model:2" in run("alias", "model@prod").stdout
    run("alias", "model@prod", 2, "--expect", "model:1")
    assert "Nothing changed" in run("alias", "model@prod", 2).stderr
    run("rollback", "model@prod", "--expect", 1, raises=ConflictError)
    assert run("rollback", "model@prod").stdout == "model@prod → model:1\n"
    run("alias", "model@prod", "--remove", raises=ConflictError, match="--force")
    assert run("alias", "model@prod", "--remove", "--force").stdout == "Removed model@prod.\n"

    moves = json_lines(run("history", "model@prod", "--json").stdout)
    assert [(move["from"], move["to"]) for move in moves] == [(None, 1), (1, 2), (1, 2), (2, 1), (1, None)]
    assert run("history", "model").stdout.splitlines()[4].split()[3:] == [
        "model@prod",
        "canary",
        "5%",
        "1",
        "2",
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        ["model", "1"],
        ["model@prod", "other:1"],
        ["model@prod", "latest"],
        ["model@prod", "1", "--expect", ""],
        ["model@prod", "1", "--remove"],
        ["model@prod", "--share", "10"],
        ["model@prod", "1", "--tta", "ten-crop"],
        ["model@prod", "1", "--force"],
        ["model@prod", "1", "--share", "10", "--shadow", "10"],
        ["model@prod", "--shadow", "10"],
        ["model@prod", "--note", "of no move"],
        ["model@prod", "1", "--note", "x" * 1001],
        ["model@prod", "1", "--note", "\udce9"],
        ["model@prod", "1", "--default-tta", "tencrop"],
        ["model@prod", "1", "--default-tta", "dense"],
    ],
)
def test_a_misworded_move_changes_nothing(registry, arguments):
    add(registry)
    run("alias", *arguments, raises=UsageError)
    assert [event.action for event in history.events(registry)] == ["register"]


def test_variables_meant_for_other_commands_neither_stop_a_move_nor_force_a_removal(registry, monkeypatch):
    add(registry)
    add(registry)
    monkeypatch.setenv("CNNREG_TTA", "ten-crop")
    monkeypatch.setenv("CNNREG_FORCE", "1")
    run("alias", "model@prod", 1)
    run("alias", "model@prod", "--remove", raises=ConflictError)


@pytest.fixture
def data(registry, tmp_path):
    """Labelled with the answers of tiny:2, straight from ONNX Runtime. tiny:3 has the same weights."""
    _, second, _ = (register_tiny(registry, seed=seed) for seed in (0, 1, 1))
    session = onnxruntime.InferenceSession(
        registry.file(second, CLASSIFIER), providers=["CPUExecutionProvider"]
    )
    for seed in range(12):
        image = picture(40, 40, seed)
        (logits,) = session.run(["logits"], {"pixels": np.asarray(image)[None, 4:36, 4:36]})
        folder = tmp_path / "data" / LABELS[logits.argmax()]
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{seed}.png")
    return tmp_path / "data"


def test_a_gate_passes_a_better_or_equal_version_and_stops_a_worse_one(registry, data):
    gate = ["--gate", data, "--device", "cpu"]
    run("alias", "tiny@prod", 1, *gate, raises=ConflictError, match="no version to compare")
    run("alias", "tiny@prod", 1)
    comparison, moved = json_lines(run("alias", "tiny@prod", 2, *gate, "--json").stdout)
    assert (comparison["tta"], comparison["images"], moved["model"]) == ("center", 12, "tiny:2")
    assert comparison["current_top1"] < comparison["candidate_top1"] == 1
    assert "fixed 0 and broke 0" in run("alias", "tiny@prod", 3, *gate).stdout

    for share in (100, 10):
        refused = run("alias", "tiny@prod", 1, "--share", share, *gate, raises=ConflictError, match="worse")
        assert f"fixed 0 and broke {comparison['fixed']}" in refused.stdout
    steps = [(event.action, event.target) for event in history.events(registry, "tiny@prod")]
    assert steps[1:] == [
        ("gate passed", 2),
        ("move", 2),
        ("gate passed", 3),
        ("move", 3),
        *[("gate refused", 1)] * 2,
    ]
    (kept,) = registry.attachments(registry.resolve("tiny:2"))
    assert (kept.kind, kept.result) == ("gate", comparison | {"alias": "prod"})
    assert "refused for prod: top-1 " in run("show", "tiny:1").stdout


def test_a_gate_is_void_if_the_alias_moves_while_it_measures(registry, data, monkeypatch):
    real_compare = evaluation.compare

    def compare_while_another_moves(*arguments, **options):
        aliases.move(registry, "tiny@prod", 3)
        return real_compare(*arguments, **options)

    monkeypatch.setattr(evaluation, "compare", compare_while_another_moves)
    run("alias", "tiny@prod", 1)
    run(
        "alias",
        "tiny@prod",
        2,
        "--gate",
        data,
        "--device",
        "cpu",
        raises=ConflictError,
        match="1 was expected",
    )
    assert registry.resolve("tiny@prod").number == 3


def test_upkeep_from_delete_to_verify(registry):
    first, _ = add(registry), add(registry)
    run("delete", "model:2")
    assert "model:2" in run("list", "--deleted").stdout
    assert "versions: none" in run("gc").stdout
    assert "Would remove versions: model:2" in run("gc", "--spare-days", 0, "--dry-run").stdout
    run("restore", "model:2")
    assert "Versions: 2; files: 2" in run("verify").stdout
    run("delete", "model:2")
    assert json_lines(run("gc", "--spare-days", 0, "--json").stdout) == [
        {"versions": ["model:2"], "files": 1, "size": 16}
    ]

    damage(registry, first, None)
    done = cnnreg("verify", expect=1)
    assert done.stdout.splitlines()[1].split()[:3] == ["model:1", CLASSIFIER, "missing"]
    assert done.stderr.startswith("Error: damaged versions: model:1;")
