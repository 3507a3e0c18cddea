"""Groups calls of one image, since a worker pays for each batch more than for each image in it."""

import asyncio
from collections.abc import Callable

MAX_GROUP = 64  # calls
# A group ends when no call has come for as long as one takes the device, within these bounds.
MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 0.002, 0.012
HOLD_SECONDS = 0.016  # at most, or a quarter of the wait that lies ahead anyway
BUSY_CALLS = 16  # with this many under way, the device has work, and a call loses nothing by waiting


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
            hold = max(HOLD_SECONDS, self._calls * self._pace() / 4)
            self._wait(0, asyncio.get_running_loop().time() + hold)

    def finished(self) -> None:
        self._calls -= 1

    def _wait(self, held_before: int, deadline: float) -> None:
        held, loop = len(self._held), asyncio.get_running_loop()
        if (held > held_before or self._calls - held >= BUSY_CALLS) and loop.time() < deadline:
            pause = min(max(self._pace(), MIN_PAUSE_SECONDS), MAX_PAUSE_SECONDS)
            self._timer = loop.call_later(pause, self._wait, held, deadline)
        else:
            self._expected = self._calls
            self._release()

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        held, self._held, self._timer = self._held, [], None
        self._send(held)
