"""Groups calls of one image, since a worker pays for each batch more than for each image in it."""

import asyncio
import time
from collections.abc import Callable

MAX_GROUP = 64  # calls
# A group ends when no call has come for as long as one takes the device, within these bounds.
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.002, 0.012
HOLD_SECONDS = 0.016  # at most, or a quarter of the wait that lies ahead anyway
BUSY_CALLS = 16  # with this many under way, the device has work, and a call loses nothing by waiting
# A front end that works this share of the time has calls queueing before it, and full groups clear those
# soonest. So it holds longer, by this much for each caller: a quiet model's calls don't pay for a busy one's.
SATURATED_SHARE, SATURATED_HOLD_SECONDS = 2 / 3, 0.004


class Grouper[Call]:
    """Holds calls until they are their share of those lately under way at once, or until no more come.

    The device works on `parallel` groups side by side. `pace` gives the seconds that it takes for each call.
    """

    def __init__(self, send: Callable[[list[Call]], None], parallel: int, pace: Callable[[], float]) -> None:
        self._send, self._parallel, self._pace = send, parallel, pace
        self._held: list[Call] = []
        self._timer: asyncio.Handle | None = None
        self._calls = 0  # held or sent
        self._expected = self._peak = 0  # the most at once: lately, and among the newest calls
        self._newest = 0
        self._began = self._began_cpu = 0.0  # when the first of the held calls came

    def add(self, call: Call) -> None:
        """Take a call, which must be `finished` in the end."""
        self._held.append(call)
        self._calls += 1
        self._newest += 1
        self._expected, self._peak = max(self._expected, self._calls), max(self._peak, self._calls)
        if self._newest >= 2 * self._expected:  # every caller has been back, so forget those that left
            self._expected, self._peak, self._newest = self._peak, 0, 0
        if len(self._held) >= min(MAX_GROUP, self._expected // self._parallel):
            self._release()
        elif not self._timer:
            self._began, self._began_cpu = asyncio.get_running_loop().time(), time.process_time()
            self._wait(0, max(HOLD_SECONDS, self._calls * self._pace() / 4))

    def finished(self) -> None:
        self._calls -= 1

    def _wait(self, held_before: int, hold: float) -> None:
        held, loop = len(self._held), asyncio.get_running_loop()
        waited = loop.time() - self._began
        worth_waiting = held > held_before or self._calls - held >= BUSY_CALLS
        if (worth_waiting and waited < hold) or self._saturated(waited):
            pause = min(max(self._pace(), MIN_PAUSE_SECONDS), MAX_PAUSE_SECONDS)
            self._timer = loop.call_later(pause, self._wait, held, hold)
        else:
            self._expected = self._calls
            self._release()

    def _saturated(self, waited: float) -> bool:
        longest = min(self._expected, MAX_GROUP) * SATURATED_HOLD_SECONDS
        return waited < longest and time.process_time() - self._began_cpu > SATURATED_SHARE * waited

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        held, self._held, self._timer = self._held, [], None
        self._send(held)
