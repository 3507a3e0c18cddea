import threading
from contextlib import ExitStack
from dataclasses import dataclass
from queue import SimpleQueue

import pytest

from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service.inference.batcher import Batcher, Turn
from cnnreg.service.inference.cpu import CpuBackend
from cnnreg.service.inference.views import Size
from tests.support import register_tiny


@dataclass(eq=False)
class Desk:
    capacity: int
    depth: int = 1

    def batch_size(self, waiting, running):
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

    def next_batch(self, after=1):
        self._finish.release(after)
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


@pytest.mark.parametrize(
    ("waiting", "running", "threads_at_work", "size"),
    [
        (10, [], 0, 5),  # a lone caller's views go to both cores
        (5, [5], 1, 5),
        (7, [1], 1, 4),  # or the other core would be left with single views
        (2, [4], 2, 0),  # an image is being decoded, and will join these
        (2, [], 2, 1),  # with no batch running, nothing would wake the workers again
        (30, [8], 2, 8),
    ],
)
def test_two_cores_share_the_views_evenly(registry, waiting, running, threads_at_work, size):
    graph = registry.file(register_tiny(registry), CLASSIFIER)
    network, crop = CpuBackend(2).open(graph, fixed_size=True, integer=False), Size(224, 224)
    with ExitStack() as stack:
        for _ in range(threads_at_work):
            stack.enter_context(network.cores)
        assert network.lanes([crop])[crop].batch_size(waiting, running) == size


def test_items_that_a_station_holds_back_keep_their_place_there(office):
    desk = Desk(8, depth=2)
    desk.batch_size = lambda waiting, running: 0 if running and waiting < 3 else waiting
    office.put(desk, "first")
    assert office.started() == ["first"]
    office.put(desk, "a")
    office.put(desk, "x", "y", "z", kind="full")
    office.put(Desk(1), "elsewhere")
    assert office.started() == ["elsewhere"]
    office.put(desk, "b")
    assert sorted([office.next_batch(after=2), office.started()]) == [["a", "b"], ["x", "y", "z"]]


def test_a_busy_station_does_not_hold_up_another(office):
    slow = Desk(1)
    office.put(slow, "slow0", "slow1")
    assert office.started() == ["slow0"]
    office.put(Desk(1), "quick")
    assert office.started() == ["quick"]
