import random

import pytest

from cnnreg.errors import ConflictError, NotFoundError, UsageError
from cnnreg.registry import Route, aliases, history, upkeep
from cnnreg.registry.manifest import Origin
from tests.registry.support import add

PROD = "model@prod"


@pytest.fixture
def registry(registry):
    for _ in range(4):
        add(registry)
    return registry


def target(registry, reference=PROD):
    route = registry.route(reference)
    return route.stable.number, route.canary and route.canary.number, route.share


def test_a_bare_name_follows_prod_and_no_other_alias(registry):
    aliases.move(registry, "model@staging", 2)
    assert registry.resolve("model").number == 4
    aliases.move(registry, PROD, 1)
    assert [registry.resolve(text).number for text in ("model", PROD, "model@staging")] == [1, 1, 2]
    assert [summary.aliases for summary in registry.versions()] == [("prod",), ("staging",), (), ()]
    aliases.remove(registry, PROD, force=True)
    assert registry.resolve("model").number == 4


def test_a_removal_needs_force_only_if_it_changes_what_the_bare_name_means(registry):
    aliases.move(registry, "model@staging", 1)
    aliases.remove(registry, "model@staging")
    add(registry, origin=Origin(kind="untrained"))
    for number, share in [(1, 100), (4, 100), (3, 10)]:
        aliases.move(registry, PROD, number, share=share)
        if number != 4:
            with pytest.raises(ConflictError, match=r"newest version, model:4.*--force"):
                aliases.remove(registry, PROD)
    assert target(registry) == (4, 3, 10)
    aliases.rollback(registry, PROD)
    assert aliases.remove(registry, PROD).source == 4


def test_rollback_brings_back_a_removed_alias_with_its_past(registry):
    with pytest.raises(NotFoundError, match="no alias"):
        aliases.rollback(registry, PROD)
    aliases.move(registry, PROD, 4)
    aliases.remove(registry, PROD)  # what came before a fresh start is forgotten
    for number in (1, 2, 1, 4):
        aliases.move(registry, PROD, number)
    aliases.rollback(registry, PROD)
    aliases.move(registry, PROD, 3)
    aliases.move(registry, PROD, 4, share=10)
    for _ in range(2):
        aliases.remove(registry, PROD, force=True)
        aliases.rollback(registry, PROD, expect=aliases.ABSENT)
        assert target(registry, "model") == (3, None, 0)
    assert [aliases.rollback(registry, PROD).target for _ in range(3)] == [1, 2, 1]
    with pytest.raises(ConflictError, match="no version to roll back to"):
        aliases.rollback(registry, PROD)


def test_a_removed_alias_comes_back_to_its_last_version_that_is_not_deleted(registry):
    for number in (1, 2):
        aliases.move(registry, PROD, number)
    aliases.remove(registry, PROD, force=True)
    for number in (1, 2):
        upkeep.delete(registry, f"model:{number}")
    with pytest.raises(ConflictError, match="its versions were deleted"):
        aliases.rollback(registry, PROD)
    upkeep.restore(registry, "model:1")
    assert aliases.rollback(registry, PROD).target == 1


def test_each_rollback_goes_one_step_further_back(registry):
    for number in (1, 3, 3, 2):
        aliases.move(registry, PROD, number)
    assert aliases.rollback(registry, PROD).target == 3
    aliases.move(registry, PROD, 4)
    assert [aliases.rollback(registry, PROD).target for _ in range(2)] == [3, 1]
    with pytest.raises(ConflictError, match="no version to roll back to"):
        aliases.rollback(registry, PROD)
    assert target(registry) == (1, None, 0)


def test_rollback_passes_over_deleted_versions(registry):
    for number in (1, 2, 3, 4):
        aliases.move(registry, PROD, number)
    upkeep.delete(registry, "model:2")
    assert [aliases.rollback(registry, PROD).target for _ in range(2)] == [3, 1]


def test_a_conditional_move_happens_only_from_the_expected_version(registry):
    with pytest.raises(ConflictError, match="does not exist"):
        aliases.move(registry, PROD, 2, expect=1)
    aliases.move(registry, PROD, 1, expect=aliases.ABSENT)
    aliases.move(registry, PROD, 2, expect=1)
    for attempt in (
        lambda: aliases.move(registry, PROD, 3, expect=1),
        lambda: aliases.move(registry, PROD, 3, expect=aliases.ABSENT),
        lambda: aliases.rollback(registry, PROD, expect=1),
        lambda: aliases.remove(registry, PROD, expect=1),
    ):
        with pytest.raises(ConflictError, match="points at version 2"):
            attempt()
    assert len(history.events(registry, PROD)) == 2


@pytest.mark.parametrize("share", [100, 10])
def test_an_alias_takes_only_a_live_trained_version(registry, share):
    aliases.move(registry, PROD, 1)
    untrained = add(registry, origin=Origin(kind="untrained"))
    upkeep.delete(registry, "model:2")
    for number, error in [(untrained.number, ConflictError), (2, NotFoundError), (99, NotFoundError)]:
        with pytest.raises(error):
            aliases.move(registry, PROD, number, share=share)
    assert target(registry) == (1, None, 0)


def test_a_canary_is_raised_promoted_and_rolled_back(registry):
    aliases.move(registry, PROD, 1)
    aliases.move(registry, PROD, 2, share=10)
    assert target(registry) == target(registry, "model") == (1, 2, 10)
    assert target(registry, "model:1") == (1, None, 0)
    assert registry.resolve(PROD).number == 1
    assert registry.versions()[1].canaries == {"prod": 10}
    aliases.move(registry, PROD, 2, share=50)
    assert target(registry) == (1, 2, 50)
    aliases.move(registry, PROD, 2)
    assert target(registry) == (2, None, 0)
    aliases.rollback(registry, PROD)
    assert target(registry) == (1, None, 0)


@pytest.mark.parametrize(
    "end",
    [
        lambda registry: aliases.rollback(registry, PROD),
        lambda registry: aliases.move(registry, PROD, 2),
        lambda registry: aliases.move(registry, PROD, 3, share=0),
    ],
    ids=["rollback", "stable-again", "no-share"],
)
def test_ending_a_canary_keeps_the_stable_version_and_its_past(registry, end):
    aliases.move(registry, PROD, 1)
    aliases.move(registry, PROD, 2)
    aliases.move(registry, PROD, 3, share=0.5)
    assert end(registry).action == "end canary"
    assert target(registry) == (2, None, 0)
    assert aliases.rollback(registry, PROD).target == 1


def test_a_canary_needs_a_different_stable_version_and_a_percentage(registry):
    with pytest.raises(ConflictError, match="needs a stable version"):
        aliases.move(registry, PROD, 1, share=10)
    aliases.move(registry, PROD, 1)
    with pytest.raises(ConflictError, match="must be another"):
        aliases.move(registry, PROD, 1, share=10)
    for share in (-1, 101, float("nan")):
        with pytest.raises(UsageError, match="percentage"):
            aliases.move(registry, PROD, 2, share=share)


def test_a_canary_gets_its_share_and_keeps_its_images_as_the_share_grows():
    images = [random.Random(seed).randbytes(20) for seed in range(5000)]

    def sent(share):
        return {image for image in images if Route("stable", "canary", share).pick(image) == "canary"}

    assert len(sent(10)) == pytest.approx(500, abs=65)  # three standard deviations
    assert set() == sent(0) < sent(10) < sent(11) < sent(100) == set(images)
    # SHA-256("abc") starts with 0xba78, which is 72.8% of the way up, in every process and release.
    assert [Route("stable", "canary", share).pick(b"abc") for share in (72.8, 72.9)] == ["stable", "canary"]


def test_history_says_who_moved_what(registry, monkeypatch):
    monkeypatch.setenv("CNNREG_ACTOR", "release job")
    aliases.move(registry, PROD, 1)
    monkeypatch.delenv("CNNREG_ACTOR")
    monkeypatch.setenv("LOGNAME", "operator")
    aliases.move(registry, "model@staging", 4)
    aliases.move(registry, PROD, 2, share=10)
    assert aliases.move(registry, PROD, 2, share=10) is None
    aliases.move(registry, PROD, 2)
    aliases.rollback(registry, PROD)
    aliases.remove(registry, PROD, force=True)

    moves = history.events(registry, PROD)
    assert [(move.action, move.source, move.target, move.share) for move in moves] == [
        ("move", None, 1, None),
        ("canary", 1, 2, 10),
        ("move", 1, 2, None),
        ("rollback", 2, 1, None),
        ("remove", 1, None, None),
    ]
    assert [move.actor.partition("@")[0] for move in moves[:2]] == ["release job", "operator"]
    assert moves[0].time < moves[-1].time
    assert len(history.events(registry, "model")) == 4 + 6
    with pytest.raises(NotFoundError, match="the models are: model"):
        history.events(registry, "nobody")
