"""What every call gets, by any protocol: a request id, a status, a count and a line in the log."""

import itertools
import logging
import secrets
import time
from functools import cache
from typing import Any

from cnnreg.errors import CnnregError
from cnnreg.service.requests import metrics
from cnnreg.service.requests.responder import INTERNAL

log = logging.getLogger(__name__)

REQUEST_ID = "x-request-id"
_ids = itertools.count(secrets.randbits(63))


class CallReport:
    def __init__(self, method: str, sent_id: object) -> None:
        self.id = str(sent_id)[:128] if sent_id else f"{next(_ids):016x}"
        self._method, self._started = method, time.perf_counter()

    def end(self, error: BaseException | None) -> tuple[str, str]:
        """The call's status, and the message for its caller."""
        if error is None:
            status, message = "OK", ""
        elif isinstance(error, CnnregError):
            status, message = error.status, str(error)[:2000]  # it may travel in a header
        elif isinstance(error, Exception):
            log.error("a call failed", exc_info=error, extra={"request_id": self.id})
            status, message = "INTERNAL", INTERNAL
        else:
            status, message = "CANCELLED", ""
        seconds, (calls, times) = time.perf_counter() - self._started, _series(self._method, status)
        calls.inc()
        times.observe(seconds)
        # Under overload, a line for each refusal would only add to the load.
        level = logging.DEBUG if status in ("OK", "CANCELLED", "RESOURCE_EXHAUSTED") else logging.INFO
        if log.isEnabledFor(level):
            details = {
                "request_id": self.id,
                "method": self._method,
                "status": status,
                "error": message or None,
            }
            log.log(level, "call", extra={**details, "seconds": round(seconds, 4)})
        return status, message


@cache
def _series(method: str, status: str) -> tuple[Any, Any]:
    return metrics.CALLS.labels(method, status), metrics.CALL_SECONDS.labels(method)
