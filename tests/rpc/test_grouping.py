"""How a front end groups calls of one image, against a device that takes 30 ms for any group."""

import asyncio
import selectors
import time

import pytest

from cnnreg.service.requests.grouping import MAX_GROUP, Grouper


class Clock(selectors.SelectSelector):
    """Jumps to an event loop's next timer, so that the machine's speed doesn't matter."""

    now = 0.0

    def select(self, timeout):
        self.now += timeout
        return []

    def loop(self):
        loop = asyncio.SelectorEventLoop(self)
        loop.time = lambda: self.now
        return loop


def groups_of(parallel, *phases):
    """The sizes of the groups in each phase, in which so many callers each call twelve times in a row."""

    async def run():
        def send(calls):
            sizes[-1].append(len(calls))
            loop.call_later(0.03, lambda: [call.set_result(None) for call in calls])

        async def caller():
            for _ in range(12):
                grouper.add(call := loop.create_future())
                await call
                grouper.finished()

        loop, grouper, sizes = asyncio.get_running_loop(), Grouper(send, parallel, lambda: 0.01), []
        for callers in phases:
            sizes.append([])
            await asyncio.gather(*(caller() for _ in range(callers)))
        return sizes

    return asyncio.run(run(), loop_factory=Clock().loop)


def commonest(sizes):
    return max(sizes, key=sizes.count)


@pytest.mark.parametrize(
    ("parallel", "callers", "size"), [(2, 8, 4), (1, 8, 8), (16, 8, 1), (1, 4 * MAX_GROUP, MAX_GROUP)]
)
def test_each_core_gets_its_share_of_the_callers(parallel, callers, size):
    (sizes,) = groups_of(parallel, callers)
    assert (commonest(sizes), max(sizes), sum(sizes)) == (size, size, 12 * callers)


def test_when_half_the_callers_leave_the_rest_still_use_both_cores():
    assert max(groups_of(2, 8, 4)[1][-10:]) <= 2


def sizes_and_waits(monkeypatch, interval, busy, burst=0):
    """For calls that come at a steady interval, to a front end that is busy for that share of the time."""

    async def run():
        def send(calls):
            sizes.append(len(calls))
            waits.append(loop.time() - calls[0])
            loop.call_later(2 * interval, lambda: [grouper.finished() for _ in calls])

        loop, grouper, sizes, waits = asyncio.get_running_loop(), Grouper(send, 1, lambda: 0), [], []
        monkeypatch.setattr(time, "process_time", lambda: busy * loop.time())
        for _ in range(burst):
            grouper.add(loop.time())
        await asyncio.sleep(10)
        del sizes[:], waits[:]
        for _ in range(3000):
            grouper.add(loop.time())
            await asyncio.sleep(interval)
        return sizes, waits

    return asyncio.run(run(), loop_factory=Clock().loop)


def test_only_a_saturated_front_end_holds_calls_until_their_group_is_full(monkeypatch):
    assert commonest(sizes_and_waits(monkeypatch, 0.0015, busy=0.9)[0]) == MAX_GROUP
    assert max(sizes_and_waits(monkeypatch, 0.0015, busy=0.5)[1]) < 0.02


@pytest.mark.parametrize("burst", [0, 16 * MAX_GROUP])
def test_a_quiet_models_calls_are_not_held_for_a_busy_ones(monkeypatch, burst):
    _, waits = sizes_and_waits(monkeypatch, 0.05, busy=1, burst=burst)
    assert max(waits) < 0.3
    assert max(waits[8:]) < 0.02


def test_no_call_waits_while_a_core_is_free():
    sent = []
    grouper = Grouper(sent.append, 2, lambda: 0.01)  # with no event loop, it could not wait
    for call in "ab":
        grouper.add(call)
    assert sent == [["a"], ["b"]]
