import threading
from contextlib import ExitStack
from dataclasses import dataclass
from queue import SimpleQueue

import pytest

from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service.inference.backend import GraphFile
from cnnreg.service.inference.batcher import Batcher, Turn, Work
from cnnreg.service.inference.cpu import CpuBackend
from cnnreg.service.inference.views import Size
from tests.support import register_tiny


@dataclass(eq=False)
class Target:
    capacity: int
    depth: int = 1

    def batch_size(self, waiting, running, together):
        return min(waiting, self.capacity)


class Named(Work):
    abandoned = False

    def __init__(self, target, kind, names):
        super().__init__(target, kind, len(names), cost=1)
        self.names = names


class Stepper:
    """A batcher whose batches end only when the test says so."""

    def __init__(self, threads):
        self._started, self._finish = SimpleQueue(), threading.Semaphore(0)
        self.batcher = Batcher("test", threads, self._run)

    def _run(self, batch):
        self._started.put([name for work, span in batch.items() for name in work.names[span]])
        self._finish.acquire()

    def put(self, target, *names, kind=None):
        self.batcher.put(Turn(), [work := Named(target, kind, names)])
        return work

    def started(self):
        return self._started.get(timeout=30)

    def next_batch(self, after=1):
        self._finish.release(after)
        return self.started()

    def close(self):
        self._finish.release(1000)
        self.batcher.close()


@pytest.fixture
def steps():
    steps = Stepper(threads=2)
    yield steps
    steps.close()


def test_callers_share_a_batch_but_kinds_do_not(steps):
    target = Target(8)
    steps.put(target, "first")
    assert steps.started() == ["first"]
    steps.put(target, "a")
    steps.put(target, "other", kind="other")
    steps.put(target, "b", "c")
    assert steps.next_batch() == ["a", "b", "c"]
    assert steps.next_batch() == ["other"]


def test_a_small_caller_does_not_wait_behind_a_large_one(steps):
    target = Target(2)
    steps.put(target, *(f"large{n}" for n in range(144)))
    assert steps.started() == ["large0", "large1"]
    steps.put(target, "small")
    assert steps.next_batch() == ["large2", "small"]


def test_a_run_of_small_callers_does_not_starve_a_large_one(steps):
    target = Target(1)
    steps.put(target, *(f"large{n}" for n in range(5)))
    order = steps.started()
    for _ in range(10):
        steps.put(target, "small")
        order += steps.next_batch()
    assert "large3" in order


def test_abandoned_items_are_never_run(steps):
    target = Target(8)
    steps.put(target, "first")
    steps.started()
    steps.put(target, "gone", kind="alone").abandoned = steps.put(target, "gone").abandoned = True
    steps.put(target, "kept")
    assert steps.next_batch() == ["kept"]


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
    network, crop = CpuBackend(2).open(GraphFile(graph, "", 32, fixed_size=True)), Size(224, 224)
    with ExitStack() as stack:
        for _ in range(threads_at_work):
            stack.enter_context(network.cores)
        assert network.runners([crop])[crop].batch_size(waiting, running) == size


def test_items_that_a_target_holds_back_keep_their_place_there(steps):
    target = Target(8, depth=2)
    target.batch_size = lambda waiting, running, _: 0 if running and waiting < 3 else waiting
    steps.put(target, "first")
    assert steps.started() == ["first"]
    steps.put(target, "a")
    steps.put(target, "x", "y", "z", kind="full")
    steps.put(Target(1), "elsewhere")
    assert steps.started() == ["elsewhere"]
    steps.put(target, "b")
    assert sorted([steps.next_batch(after=2), steps.started()]) == [["a", "b"], ["x", "y", "z"]]


def test_a_busy_target_does_not_hold_up_another(steps):
    slow = Target(1)
    steps.put(slow, "slow0", "slow1")
    assert steps.started() == ["slow0"]
    steps.put(Target(1), "quick")
    assert steps.started() == ["quick"]
