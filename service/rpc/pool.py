"""The loaded models, kept in step with the registry."""

import logging
import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from cnnreg.errors import CnnregError, NotFoundError, UsageError, listing
from cnnreg.registry import Registry, Route, Summary, Version
from cnnreg.registry.references import Reference
from cnnreg.service.inference.backend import Network, OutOfMemoryError
from cnnreg.service.inference.engine import Engine, Files
from cnnreg.service.rpc import metrics

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
RETRY_SECONDS = 10.0
# On a GPU each choice of scales holds sessions of its own, which the memory budget doesn't see.
MAX_ENTRIES = 64


class Loaded(Protocol):
    @property
    def networks(self) -> Mapping[str, Network]: ...


LoadedT = TypeVar("LoadedT", bound=Loaded, covariant=True)


class Use(Hashable, Protocol[LoadedT]):
    """What a version is wanted for, and so which of its graphs to load."""

    def load(self, engine: Engine, version: Version, files: Files) -> LoadedT:
        """Return once it is warm."""


@dataclass
class Served(Generic[LoadedT]):
    """A route with its versions loaded. A call keeps the one that it started with."""

    route: Route
    loaded: Mapping[Version, LoadedT]
    used: float = field(default_factory=time.monotonic)

    def pick(self, image: bytes) -> LoadedT:
        return self.loaded.get(self.route.pick(image)) or self.loaded[self.route.stable]


class ModelPool:
    """Loads on demand, swaps when a reference moves, and unloads the least recently used.

    With `exposed` references, it serves only those: every version of a bare name, else just what is named.
    """

    def __init__(self, registry: Registry, engine: Engine, budget: int, exposed: Sequence[str] = ()) -> None:
        self._registry, self._engine, self._budget = registry, engine, budget
        self._exposed = [Reference.parse(reference) for reference in exposed]
        self._served: dict[tuple[str, Use[Any]], Served[Any]] = {}
        self._locks: dict[str, threading.Lock] = {}
        self._retry_at: dict[Route, float] = {}
        self._outage: str | None = None
        threading.Thread(target=self._follow, name="follow", daemon=True).start()

    def cached(self, reference: str, use: Use[LoadedT]) -> Served[LoadedT] | None:
        if served := self._served.get((reference, use)):
            served.used = time.monotonic()
        return served

    def get(self, reference: str, use: Use[LoadedT]) -> Served[LoadedT]:
        """Blocks while it loads, but only callers of the same name."""
        name = self.route(reference).stable.name
        with self._locks.setdefault(name, threading.Lock()):
            if not (served := self.cached(reference, use)):
                served = self._served[reference, use] = self._load_what_works(self.route(reference), use)
                self._evict()
        return served

    def route(self, reference: str) -> Route:
        """Where a reference is being served from; this needs no database once it is loaded."""
        wanted = self._expose(reference)
        for (key, _), served in self._served.copy().items():
            if key in (reference, wanted):
                return served.route
            for version in _versions(served.route):
                if str(version) == wanted:
                    return Route(version)
        return self._registry.route(wanted)

    def versions(self) -> list[Summary]:
        """Those that callers can reach."""
        if not self._exposed:
            return self._registry.versions()
        whole, pinned = self._whole_names(), self._pinned_versions()
        names = sorted({reference.name for reference in self._exposed})
        summaries = (summary for name in names for summary in self._registry.versions(name))
        return [summary for summary in summaries if summary.name in whole or str(summary) in pinned]

    def _expose(self, reference: str) -> str:
        """What to ask the registry for, if the reference is one that this server serves."""
        wanted = Reference.parse(reference)
        if not self._exposed or wanted.name in self._whole_names() or wanted in self._exposed:
            return reference
        same_name = [each for each in self._exposed if each.name == wanted.name]
        if same_name and wanted == Reference(wanted.name):
            return str(same_name[0])
        if same_name and reference in self._pinned_versions():
            return reference
        raise NotFoundError(f"{reference} is not served here; this server has {listing(self._exposed)}")

    def _whole_names(self) -> set[str]:
        return {each.name for each in self._exposed if each == Reference(each.name)}

    def _pinned_versions(self) -> set[str]:
        pinned: set[str] = set()
        for each in self._exposed:
            with suppress(NotFoundError):
                if each != Reference(each.name):
                    pinned.update(map(str, _versions(self.route(str(each)))))
        return pinned

    def _load_what_works(self, route: Route, use: Use[LoadedT]) -> Served[LoadedT]:
        """Without a broken canary, which the follower then keeps trying."""
        stable = self._load(Route(route.stable), use)
        with suppress(CnnregError):
            return self._load(route, use) if route.canary else stable
        return stable

    def _load(self, route: Route, use: Use[LoadedT]) -> Served[LoadedT]:
        loaded = {route.stable: self._load_version(route.stable, use)}
        if route.canary:
            with suppress(UsageError):  # a use that doesn't suit the canary stays with the stable version
                loaded[route.canary] = self._load_version(route.canary, use)
        return Served(route, loaded)

    def _load_version(self, version: Version, use: Use[LoadedT]) -> LoadedT:
        while True:
            try:
                return use.load(self._engine, version, self._registry.file)
            except UsageError:
                raise
            except Exception as error:
                if not (isinstance(error, OutOfMemoryError) and self._unload_one(sparing=version.name)):
                    metrics.LOAD_FAILURES.labels(str(version), type(error).__name__).inc()
                    raise

    def _evict(self) -> None:
        while (entries := list(self._served.copy().values()))[1:] and (
            len(entries) > MAX_ENTRIES or _bytes(entries) > self._budget
        ):
            self._unload_one()

    def _unload_one(self, sparing: str | None = None) -> bool:
        """The least recently used. Its graphs go once no other entry or call uses them."""
        ages = {
            key: each.used for key, each in self._served.copy().items() if each.route.stable.name != sparing
        }
        if ages:
            oldest = min(ages, key=ages.__getitem__)
            self._served.pop(oldest, None)
            log.info("unloaded", extra={"reference": oldest[0]})
        return bool(ages)

    def _follow(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            try:
                for reference in {reference for reference, _ in self._served.copy()}:
                    self._refresh(reference)
            except Exception as error:
                metrics.REGISTRY_ERRORS.inc()
                if self._outage != str(error):
                    log.warning("can't follow the registry; still serving", extra={"error": str(error)})
                self._outage = str(error)
            else:
                self._outage = None

    def _refresh(self, reference: str) -> None:
        try:
            route = self._registry.route(self._expose(reference))
        except NotFoundError:
            for key in [key for key in self._served.copy() if key[0] == reference]:
                self._served.pop(key, None)
            return
        entries = self._served.copy().items()
        stale = {key: served for key, served in entries if key[0] == reference and served.route != route}
        if not stale or time.monotonic() < self._retry_at.get(route, 0):
            return
        details = {"reference": reference, "model": "+".join(map(str, _versions(route)))}
        fresh = {}
        for key, old in stale.items():
            try:
                fresh[key] = self._load(route, key[1])
                fresh[key].used = old.used
            except UsageError:
                continue
            except Exception as error:
                self._retry_at[route] = time.monotonic() + RETRY_SECONDS
                log.error("can't load; the old version stays", extra={**details, "error": str(error)})
                return
        self._served.update(fresh)
        # A use that doesn't suit the new version goes, so that its callers learn why.
        for key in stale.keys() - fresh.keys():
            self._served.pop(key, None)
        self._evict()
        log.info("swapped", extra=details)


def _versions(route: Route) -> list[Version]:
    return [route.stable, route.canary] if route.canary else [route.stable]


def _bytes(entries: Sequence[Served[Loaded]]) -> int:
    graphs = {
        version.manifest.files[graph]
        for served in entries
        for version, loaded in served.loaded.items()
        for graph in loaded.networks
    }
    return sum(blob.size for blob in graphs)
