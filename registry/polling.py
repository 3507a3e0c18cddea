"""Polling many references at the cost of one small query."""

import time

from sqlalchemy import func, select

from cnnreg.registry.core import Registry
from cnnreg.registry.records import Route
from cnnreg.registry.schema import attachments, format_of, moves

# An index that is edited by hand or restored from a backup may show no new event.
MAX_AGE_SECONDS = 10.0

_NEWEST_ROWS = select(*(select(func.max(each.c.id)).scalar_subquery() for each in (moves, attachments)))


class RouteCache:
    """Where references lead, as of the last `refresh` or later. It is for one thread."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._routes: dict[str, Route] = {}
        self._revision: object = None
        self._expiry = 0.0

    def refresh(self) -> None:
        """Forget all routes, unless the registry is known to be unchanged."""
        revision, now = self._read_revision(), time.monotonic()
        if revision is None or revision != self._revision or now > self._expiry:
            self._routes, self._revision, self._expiry = {}, revision, now + MAX_AGE_SECONDS

    def route(self, reference: str) -> Route:
        if reference not in self._routes:
            self._routes[reference] = self._registry.route(reference)
        return self._routes[reference]

    def _read_revision(self) -> object:
        """Every change to a route adds an event or an attachment. Format 1 doesn't record them all."""
        try:
            with self._registry.database.reading() as connection:
                return connection.execute(_NEWEST_ROWS).one() if format_of(connection) > 1 else None
        except Exception:  # which `route` then raises too
            return None
