"""Whether a worker takes a call: better to refuse it at once than to answer it too late."""

import math
import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from cnnreg.errors import OverloadedError

FULL = "the server is full ({}); try again shortly"
# The engine works through a large call piece by piece, so none counts for more than this part of a limit.
LARGEST_SHARE = 1 / 16
MAX_WAIT_SECONDS = 10.0
# The part of a call's deadline that it may expect to spend behind others.
DEADLINE_SHARE = 0.6
_MEMORY = 0.98
# A server's first answer took the time of all the calls that shared its batches, not just its own.
_SHARERS = 16
# A front end doesn't see other front ends' calls finish, so it repeats a refusal only for this long.
REPEAT_SECONDS = 0.25
_LIKE_DEADLINES = 1.1


class BusyError(OverloadedError):
    """A refusal that the same call would get with other images too."""


class Admission:
    """Bounds the queue by views, by decoded pixels, and by the wait that the recent pace predicts."""

    def __init__(self, views: int, pixels: int) -> None:
        self._max_views, self._max_pixels = views, pixels
        self._calls = self._views = self._pixels = 0
        self._recent_seconds, self._recent_views = 0.0, 0.0
        self._last_progress = 0.0

    @contextmanager
    def admit(self, views: int, pixels: int, seconds_left: float | None) -> Iterator[None]:
        views = min(views, int(self._max_views * LARGEST_SHARE))
        pixels = min(pixels, int(self._max_pixels * LARGEST_SHARE))
        if not self._calls:
            self._last_progress = time.monotonic()
        elif self._pixels + pixels > self._max_pixels:
            raise OverloadedError(FULL.format("too many pixels are queued"))
        elif reason := self._refusal(views, seconds_left):
            raise BusyError(FULL.format(reason))
        self._count(1, views, pixels)
        try:
            yield
        finally:
            self._count(-1, -views, -pixels)

    def finished(self, views: int) -> None:
        """An image of this many views has been answered."""
        now = time.monotonic()
        self._recent_seconds = _MEMORY * self._recent_seconds + now - self._last_progress
        self._recent_views = _MEMORY * self._recent_views + views
        self._last_progress = now

    def _refusal(self, views: int, seconds_left: float | None) -> str | None:
        if self._views + views > self._max_views:
            return "too many views are queued"
        pace = self._recent_seconds / max(self._recent_views, min(self._calls, _SHARERS))
        if self._calls * pace > MAX_WAIT_SECONDS:
            return "too many calls are queued"
        # Callers take turns, so each gets ahead of this one by at most as many views as it has itself.
        if (
            seconds_left is not None
            and min(self._views, self._calls * views) * pace > DEADLINE_SHARE * seconds_left
        ):
            return "the call would miss its deadline"
        return None

    def _count(self, calls: int, views: int, pixels: int) -> None:
        self._calls += calls
        self._views += views
        self._pixels += pixels


class Refusals:
    """A worker's refusals, which a front end repeats to like calls until the queue has moved.

    Under overload most calls are refused, and carrying each to the worker would take cores from the rest.
    """

    def __init__(self) -> None:
        self._recent: dict[Hashable, tuple[float, str]] = {}  # the call's seconds left, and why
        self._expiry = 0.0

    @contextmanager
    def attempt(self, kind: Hashable, seconds_left: float | None) -> Iterator[None]:
        """Around a call to a worker. Calls of one `kind` ask for the same work, on different images."""
        now, seconds_left = time.monotonic(), math.inf if seconds_left is None else seconds_left
        if now > self._expiry:
            self._recent, self._expiry = {}, now + REPEAT_SECONDS
        if (refused := self._recent.get(kind)) and seconds_left <= refused[0] * _LIKE_DEADLINES:
            raise BusyError(refused[1])
        try:
            yield
        except BusyError as error:
            self._recent[kind] = seconds_left, str(error)
            raise
        except BaseException:
            self._recent.clear()
            raise
        self._recent.clear()
