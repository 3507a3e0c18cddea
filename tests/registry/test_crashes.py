"""Real processes, racing and killed."""

import multiprocessing.connection
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cnnreg.registry import aliases, history, upkeep
from tests.registry import writer
from tests.registry.support import add


@pytest.fixture(scope="module")
def processes():
    """Forked from a server that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([writer.__name__, "alembic.command", "cnnreg.registry.s3", "psycopg"])
    return context


def test_eight_writers_create_a_registry_together_and_get_distinct_versions(registry, processes):
    barrier, results = processes.Barrier(8, timeout=120), processes.Queue()
    arguments = (dict(os.environ), barrier, results)
    writers = [
        processes.Process(target=writer.export_together, args=arguments, daemon=True) for _ in range(8)
    ]
    for process in writers:
        process.start()
    for process in writers:
        process.join()
    assert [process.exitcode for process in writers] == [0] * 8

    numbers, shared_numbers, won = zip(*(results.get() for _ in writers), strict=True)
    assert sorted(numbers) == list(range(1, 9))
    assert set(shared_numbers) == {9}
    assert sum(won) == 1
    assert registry.resolve("model@prod").number == numbers[won.index(True)]
    assert upkeep.verify(registry).problems == []


def test_threads_share_one_registry(registry):
    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(lambda _: add(registry), range(24)))
    assert sorted(version.number for version in made) == list(range(1, 25))


@pytest.mark.parametrize("rounds", [12, pytest.param(100, marks=pytest.mark.slow)])
def test_kill_9_during_export_alias_or_gc_leaves_a_whole_registry(registry, processes, rounds):
    delays = random.Random(0)
    aliases.move(registry, "model@prod", add(registry).number)
    for _ in range(rounds):
        pipes = [processes.Pipe() for _ in range(2)]
        writers = [
            processes.Process(target=writer.churn, args=(dict(os.environ), end), daemon=True)
            for _, end in pipes
        ]
        for process in writers:
            process.start()
        try:
            assert multiprocessing.connection.wait([moved for moved, _ in pipes], timeout=120)
        finally:
            for process in writers:
                time.sleep(delays.uniform(0, 0.15))
                process.kill()
                process.join()
        assert [process.exitcode for process in writers] == [-signal.SIGKILL] * 2
        with registry.database.writing():  # PostgreSQL may still be committing for a killed writer
            pass

        assert upkeep.verify(registry).problems == []
        moves = history.events(registry, "model@prod")
        assert registry.resolve("model@prod").number == moves[-1].target
        assert [move.source for move in moves[1:]] == [move.target for move in moves[:-1]]
    assert len(moves) > rounds
