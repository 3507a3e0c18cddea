import threading
from dataclasses import dataclass
from queue import SimpleQueue

import pytest

from cnnreg.service.inference.batcher import Batcher, Turn


@dataclass(eq=False)
class Desk:
    capacity: int
    depth: int = 1

    def batch_size(self, waiting):
        return min(waiting, self.capacity)


@dataclass
class Slip:
    name: str
    abandoned: bool = False


class Office:
    """A batcher whose batches end only when the test says so."""

    def __init__(self, threads):
        self._started, self._finish = SimpleQueue(), threading.Semaphore(0)
        self.batcher = Batcher("test", threads, self._run)

    def _run(self, _, slips):
        self._started.put([slip.name for slip in slips])
        self._finish.acquire()

    def put(self, desk, *slips, kind=None):
        slips = [Slip(slip) if isinstance(slip, str) else slip for slip in slips]
        self.batcher.put(Turn(), [(desk, kind, 1, slip) for slip in slips])

    def started(self):
        return self._started.get(timeout=30)

    def next_batch(self):
        self._finish.release()
        return self.started()

    def close(self):
        self._finish.release(1000)
        self.batcher.close()


@pytest.fixture
def office():
    office = Office(threads=2)
    yield office
    office.close()


def test_callers_share_a_batch_but_kinds_do_not(office):
    desk = Desk(8)
    office.put(desk, "first")
    assert office.started() == ["first"]
    office.put(desk, "a")
    office.put(desk, "other", kind="other")
    office.put(desk, "b", "c")
    assert office.next_batch() == ["a", "b", "c"]
    assert office.next_batch() == ["other"]


def test_a_small_caller_does_not_wait_behind_a_large_one(office):
    desk = Desk(2)
    office.put(desk, *(f"large{n}" for n in range(144)))
    assert office.started() == ["large0", "large1"]
    office.put(desk, "small")
    assert office.next_batch() == ["large2", "small"]


def test_a_run_of_small_callers_does_not_starve_a_large_one(office):
    desk = Desk(1)
    office.put(desk, *(f"large{n}" for n in range(5)))
    order = office.started()
    for _ in range(10):
        office.put(desk, "small")
        order += office.next_batch()
    assert "large3" in order


def test_abandoned_items_are_never_run(office):
    desk = Desk(8)
    office.put(desk, "first")
    office.started()
    office.put(desk, Slip("gone", abandoned=True), kind="alone")
    office.put(desk, Slip("gone", abandoned=True), "kept")
    assert office.next_batch() == ["kept"]


def test_a_busy_station_does_not_hold_up_another(office):
    slow = Desk(1)
    office.put(slow, "slow0", "slow1")
    assert office.started() == ["slow0"]
    office.put(Desk(1), "quick")
    assert office.started() == ["quick"]
