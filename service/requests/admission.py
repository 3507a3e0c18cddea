"""Whether a call is taken: better to refuse it at once than to answer it too late."""

import time

from cnnreg.errors import OverloadedError

FULL = "the server is full ({}); try again shortly"
# The engine works through a large call piece by piece, so none counts for more than this part of a limit.
LARGEST_SHARE = 1 / 16
MAX_WAIT_SECONDS = 10.0
# The part of a call's deadline that it may expect to spend behind others.
DEADLINE_SHARE = 0.6
# The pace is a moving average over about this many seconds of work, within these numbers of replies.
PACE_SECONDS = 3.0
MIN_PACE_REPLIES, MAX_PACE_REPLIES = 4, 50


class Admission:
    """Bounds one front end's queue at a worker by views, by pixels, and by the wait that its pace predicts.

    Other front ends' calls slow that pace, so it needs to know nothing else of them.
    """

    def __init__(self, views: int, pixels: int) -> None:
        self._max_views, self._max_pixels = views, pixels
        # A server's first answer took the time of all the calls that shared its batches, not just its own.
        self._sharers = max(16, views // 256)
        self.calls = self._views = self._pixels = 0
        self._recent_seconds, self._recent_views = 0.0, 0.0
        self._last_progress = 0.0

    @property
    def pace(self) -> float:
        """Seconds for each view."""
        return self._recent_seconds / max(self._recent_views, min(self.calls, self._sharers), 1)

    def admit(self, views: int, pixels: int, seconds_left: float | None) -> tuple[int, int]:
        """Count a call in, or raise. Returns what to `release` when it ends."""
        views = min(views, int(self._max_views * LARGEST_SHARE))
        pixels = min(pixels, int(self._max_pixels * LARGEST_SHARE))
        self.check(views, pixels, seconds_left)
        if not self.calls:
            self._last_progress = time.monotonic()
        self.calls, self._views, self._pixels = self.calls + 1, self._views + views, self._pixels + pixels
        return views, pixels

    def check(self, views: int, pixels: int, seconds_left: float | None) -> None:
        """Raise if such a call would be refused now."""
        if self.calls and (reason := self._refusal(views, pixels, seconds_left)):
            raise OverloadedError(FULL.format(reason))

    def release(self, views: int, pixels: int) -> None:
        self.calls, self._views, self._pixels = self.calls - 1, self._views - views, self._pixels - pixels

    def finished(self, views: int) -> None:
        """Images of this many views have been answered."""
        took = (now := time.monotonic()) - self._last_progress
        decay = 1 - min(max(took / PACE_SECONDS, 1 / MAX_PACE_REPLIES), 1 / MIN_PACE_REPLIES)
        self._recent_seconds = decay * self._recent_seconds + took
        self._recent_views = decay * self._recent_views + views
        self._last_progress = now

    def _refusal(self, views: int, pixels: int, seconds_left: float | None) -> str | None:
        if self._pixels + pixels > self._max_pixels:
            return "too many pixels are queued"
        if self._views + views > self._max_views:
            return "too many views are queued"
        if self.calls * (pace := self.pace) > MAX_WAIT_SECONDS:
            return "too many calls are queued"
        # Callers take turns, so each gets ahead of this one by at most as many views as it has itself.
        wait = min(self._views, self.calls * views) * pace
        if seconds_left is not None and wait > DEADLINE_SHARE * seconds_left:
            return "the call would miss its deadline"
        return None
