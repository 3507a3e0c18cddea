import random
from contextlib import suppress
from functools import partial

from sqlalchemy import event, text

from cnnreg.errors import CnnregError, NotFoundError
from cnnreg.registry import aliases, polling, upkeep
from cnnreg.registry.index import TUNING
from cnnreg.registry.polling import RouteCache
from tests.registry.support import add

PROD = "model@prod"


def seen(source, reference):
    with suppress(NotFoundError):
        route = source.route(reference)
        return route, [version.thresholds for version in route.roles.values()]


def test_every_kind_of_change_shows_after_a_refresh(registry, monkeypatch):
    monkeypatch.setattr(polling, "MAX_AGE_SECONDS", 1e9)
    cache, draw, made = RouteCache(registry), random.Random(0), set()
    for _ in range(3):
        add(registry)
    for step in range(90):
        number = draw.randint(1, 3)
        exact, tuning = f"model:{number}", {"thresholds": {"adaptive": step}}
        changes = [
            partial(add, registry),
            partial(aliases.move, registry, PROD, number),
            partial(aliases.move, registry, PROD, number, share=10),
            partial(aliases.set_default_tta, registry, PROD, draw.choice(["center", "ten-crop"])),
            partial(aliases.rollback, registry, PROD),
            partial(aliases.remove, registry, PROD, force=True),
            partial(upkeep.delete, registry, exact),
            partial(upkeep.restore, registry, exact),
            lambda: registry.attach(registry.resolve(exact), TUNING, tuning),  # noqa: B023
        ]
        with suppress(CnnregError):
            changes[kind := draw.randrange(len(changes))]()
            made.add(kind)
        cache.refresh()
        for reference in ("model", PROD, "model:1", "model:2"):
            assert seen(cache, reference) == seen(registry, reference)
    assert len(made) == len(changes)


def test_an_unchanged_registry_costs_one_transaction_for_all_references(registry):
    references, cache, begun = [str(add(registry)) for _ in range(5)], RouteCache(registry), []
    event.listen(registry.database.backend.engine, "begin", begun.append)
    for _ in range(2):
        begun.clear()
        cache.refresh()
        assert [str(cache.route(each).stable) for each in references] == references
    assert len(begun) == 1


def test_a_change_by_hand_shows_in_the_end(registry, monkeypatch):
    monkeypatch.setattr(polling, "MAX_AGE_SECONDS", 0)
    add(registry)
    aliases.move(registry, PROD, add(registry).number)
    (cache := RouteCache(registry)).refresh()
    assert cache.route(PROD).stable.number == 2
    with registry.database.writing() as connection:
        connection.execute(text("UPDATE cnnreg_aliases SET number = 1"))
    cache.refresh()
    assert cache.route(PROD).stable.number == 1
