"""Processes that write to a registry, for the tests that race or kill them."""

import itertools
import os
from contextlib import suppress
from datetime import timedelta

from cnnreg.errors import ConflictError, NotFoundError
from cnnreg.registry import Registry, aliases, upkeep
from tests.registry.support import add


def _open(environment):
    os.environ.update(environment)  # the fork server's dates from an earlier test
    return Registry()


def export_together(environment, barrier, results):
    registry = _open(environment)
    barrier.wait()
    own = add(registry)
    barrier.wait()
    same = add(registry, fingerprint="same")
    barrier.wait()
    try:
        won = bool(aliases.move(registry, "model@prod", own.number, expect=aliases.ABSENT))
    except ConflictError:
        won = False
    results.put((own.number, same.number, won))


def churn(environment, moved):
    """Export, alias, delete and gc without end. Contents recur, so gc and exports want the same files."""
    registry = _open(environment)
    for turn in itertools.count(os.getpid()):
        version = add(registry, content=bytes([turn % 5]) * 100_000)
        with suppress(NotFoundError):  # the other writer has deleted it
            aliases.move(registry, "model@prod", version.number)
            moved.send(None)
        for summary in registry.versions()[:-2]:
            with suppress(ConflictError, NotFoundError):
                upkeep.delete(registry, str(summary))
        upkeep.collect_garbage(registry, timedelta(0))
