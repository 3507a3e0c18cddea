"""Shadows, an alias's default protocol, notes, accuracy in lists, and the history of it all."""

from datetime import timedelta

import pytest

from cnnreg import Classifier
from cnnreg.errors import ConflictError, NotFoundError, UsageError
from cnnreg.registry import aliases, history, upkeep
from cnnreg.registry.manifest import Origin
from cnnreg.registry.records import Accuracy
from tests.registry.support import add, run
from tests.support import json_lines, register_tiny

PROD = "tiny@prod"


@pytest.fixture
def registry(registry):
    for seed in (1, 2, 3):
        register_tiny(registry, seed=seed, convolutional=seed < 3)
    aliases.move(registry, PROD, 1)
    return registry


def roles(registry):
    return {role: version.number for role, version in registry.route(PROD).roles.items()}


def test_a_shadow_becomes_a_canary_and_then_the_stable_version(registry):
    assert "tiny:2 as a shadow on 100% of images" in run("alias", PROD, 2, "--shadow", 100).stdout
    assert roles(registry) == {"stable": 1, "shadow": 2}
    assert registry.route(PROD).pick(b"any image").number == 1
    assert "prod (100% shadow)" in run("list").stdout
    run("delete", "tiny:2", raises=ConflictError, match="is the shadow of tiny@prod")
    run("alias", PROD, 2, "--share", 10)
    assert roles(registry) == {"stable": 1, "canary": 2}
    run("alias", PROD, 3, "--shadow", 10, raises=ConflictError, match="one candidate at a time")
    run("alias", PROD, 2)
    for end in (["rollback", PROD], ["alias", PROD, 3, "--shadow", 0]):
        run("alias", PROD, 3, "--shadow", "5%")
        run(*end)
        assert roles(registry) == {"stable": 2}
    actions = [event.action for event in history.events(registry, PROD)]
    assert actions == ["move", "shadow", "canary", "move", *["shadow", "end shadow"] * 2]


def protocol(registry, reference=PROD, **options):
    with Classifier(reference, registry=registry, device="cpu", for_load=False, **options) as classifier:
        return classifier.tta


def test_a_default_protocol_is_for_the_aliases_callers_who_name_none(registry):
    run("alias", PROD, 2, "--share", 10)
    run("alias", PROD, "--default-tta", "ten-crop")
    assert roles(registry) == {"stable": 1, "canary": 2}
    assert [protocol(registry, each) for each in (PROD, "tiny", "tiny:1")] == [
        "ten-crop",
        "ten-crop",
        "center",
    ]
    assert protocol(registry, tta="dense") == "dense"
    assert registry.resolve(PROD).manifest.default_protocol == "center"
    run("alias", PROD, "--default-tta", "none")
    assert protocol(registry) == "center"


def test_a_default_protocol_outlasts_a_move_and_a_rollback_restores_the_earlier_one(registry):
    run("alias", PROD, "--default-tta", "dense")
    run("alias", PROD, 2)
    assert protocol(registry) == "dense"
    run("alias", PROD, 3, raises=UsageError, match="tiny:3 can't have the default of tiny@prod")
    run("alias", PROD, 3, "--default-tta", "ten-crop")
    aliases.remove(registry, PROD)
    for expected in ("ten-crop", "dense"):
        run("rollback", PROD)
        assert protocol(registry) == expected
    aliases.move(registry, PROD, 3)  # the registry itself knows nothing of protocols
    assert protocol(registry) == "center"


def test_history_has_every_decision_with_its_note_and_outlives_the_version(registry):
    add(registry, "other")
    run("note", "tiny:3", " from the \x1b[1mnew photos\n")
    run("note", "tiny:3", "from the \x1b[1mnew photos")
    assert r"from the \x1b[1mnew photos" in run("list").stdout
    run("alias", PROD, 2, "--note", "better on cats")
    run("rollback", PROD, "--note", "worse on dogs")
    run("delete", "tiny:3", "--note", "by mistake")
    for _ in range(2):
        run("restore", "tiny:3")
    upkeep.delete(registry, "tiny:3")
    upkeep.collect_garbage(registry, timedelta(0))

    def told(*arguments):
        return [
            (each["action"], each["note"]) for each in json_lines(run("history", *arguments, "--json").stdout)
        ]

    assert told("tiny:3") == [
        ("register", None),
        ("note", "from the \x1b[1mnew photos"),
        ("delete", "by mistake"),
        ("restore", None),
        ("delete", None),
    ]
    assert told(PROD)[1:] == [("move", "better on cats"), ("rollback", "worse on dogs")]
    assert len(told()) == len(told("tiny")) + 1 == 11
    assert told("--last", 2) == told()[-2:]
    assert "worse on dogs" in run("show", "tiny:2").stdout
    run("history", "tiny:9", raises=NotFoundError)


def test_a_list_has_the_newest_evaluation_or_else_what_training_held_out(registry):
    version = add(registry, origin=Origin(kind="trained"), details={"training": {"accuracy": 0.5}})
    assert "50.0% (held out)" in run("list", "model").stdout
    for top1 in (0.6, 0.75):
        registry.attach(version, "evaluation", {"top1": top1, "tta": "center", "data": "a/val/", "images": 8})
    registry.attach(version, "localisation", {"top1": 0.1})
    assert registry.summary(version).accuracy == Accuracy(0.75, None, 8, "center", "a/val/")
    assert "75.0% (val, center)" in run("list", "model").stdout
    assert registry.versions("tiny")[0].accuracy is None


def test_each_protocol_has_the_threshold_of_its_newest_tuning(registry):
    for thresholds in ({"adaptive": 0.5, "adaptive-dense": 0.4}, {"adaptive": 0.3}):
        registry.attach(registry.resolve(PROD), "tuning", {"thresholds": thresholds})
    assert registry.resolve(PROD).thresholds == {"adaptive": 0.3, "adaptive-dense": 0.4}
    assert registry.resolve("tiny:2").thresholds == {}
