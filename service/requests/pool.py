"""The loaded models, kept in step with the registry."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field

from cnnreg.errors import CnnregError, NotFoundError, UsageError, listing
from cnnreg.records import LoadedModel
from cnnreg.registry import Registry, Route, Summary, Version
from cnnreg.registry.polling import RouteCache
from cnnreg.registry.records import Role
from cnnreg.registry.references import Reference
from cnnreg.service.inference.backend import OutOfMemoryError
from cnnreg.service.inference.engine import Engine
from cnnreg.service.requests import metrics
from cnnreg.service.requests.ensemble import as_routed, describe
from cnnreg.service.requests.operations import AnyOperation, Classify, Embed, Model

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
RETRY_SECONDS = 10.0
IDLE_SECONDS = 5.0  # unused for this long, a model makes way for a batch that finds no room
MAX_ENTRIES = 64  # each has its reference polled

Key = tuple[str, AnyOperation]


@dataclass
class Served:
    """A route with its versions loaded. A batch keeps the model that it started with."""

    route: Route
    models: Mapping[int, Model]  # by number
    used: float = field(default_factory=time.monotonic)


class ModelPool:
    """Loads on demand, swaps when a reference moves, and unloads the least recently used.

    With `exposed` references, it serves only those: every version of a bare name, else just what is named.
    Each version loads inside a `loading` context.
    """

    def __init__(
        self,
        registry: Registry,
        engine: Engine,
        budget: int | None,
        exposed: Sequence[str] = (),
        loading: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.registry, self._engine, self._loading = registry, engine, loading
        self.budget = engine.backend.limit_memory(
            budget, lambda: self._unload_one(time.monotonic() - IDLE_SECONDS)
        )
        self._exposed = [Reference.parse(reference) for reference in exposed]
        self._served: dict[Key, Served] = {}
        self._pinned: set[Key] = set()
        self._locks: dict[str, threading.Lock] = {}
        self._routes = RouteCache(registry)
        # By reference: where it leads now, and the last error in finding that out.
        self._wanted: dict[str, Route] = {}
        self._outages: dict[str, str] = {}
        self._retry_at: dict[tuple[str, Route], float] = {}  # infinite during a swap
        threading.Thread(target=self._follow, name="follow", daemon=True).start()

    def pin(self, reference: str, operation: AnyOperation | None = None) -> None:
        """Load it, by default for its usual calls, and never unload it to make room."""
        if operation is None:
            has_classes = self.route(reference).stable.manifest.labels
            operation = (Classify() if has_classes else Embed()).for_loading(1)
        self._pinned.add((reference, operation))
        self.get(reference, operation)

    def cached(self, reference: str, operation: AnyOperation) -> Served | None:
        if served := self._served.get((reference, operation)):
            served.used = time.monotonic()
        return served

    def get(self, reference: str, operation: AnyOperation) -> Served:
        """Blocks while it loads, but only callers of the same name."""
        name = self.route(reference).stable.name
        with self._locks.setdefault(name, threading.Lock()):
            if not (served := self.cached(reference, operation)):
                served = self._load_what_works(self.route(reference), operation)
                self._served[reference, operation] = served
                self._evict()
        return served

    def loaded_route(self, reference: str) -> Route | None:
        """Where a reference is being served from, if it is. This needs no database."""
        for (key, _), served in self._served.copy().items():
            if key == reference:
                return served.route
        return None

    def route(self, reference: str) -> Route:
        if route := self.loaded_route(reference) or self.loaded_route(wanted := self._expose(reference)):
            return route
        loaded = (version for served in self._served.copy().values() for version in served.route.answering)
        return next((Route(each) for each in loaded if str(each) == wanted), None) or self.registry.route(
            wanted
        )

    def versions(self) -> list[Summary]:
        """List the versions that callers can reach."""
        if not self._exposed:
            return self.registry.versions()
        whole, named = self._whole_names(), self._named_versions()
        names = sorted({reference.name for reference in self._exposed})
        summaries = (summary for name in names for summary in self.registry.versions(name))
        return [summary for summary in summaries if summary.name in whole or str(summary) in named]

    @property
    def memory(self) -> int:
        """Bytes of loaded graphs."""
        return _size(model for each in self._served.copy().values() for model in each.models.values())

    def loaded(self) -> list[LoadedModel]:
        """Each reference's versions. This needs no database."""
        models: dict[tuple[str, Role, str, float], list[Model]] = {}
        for (reference, _), served in sorted(self._served.copy().items(), key=lambda entry: entry[0][0]):
            route = served.route
            for role, version in route.roles.items():
                share = route.share if role != "stable" else 100 - (route.share if route.canary else 0)
                held = models.setdefault((reference, role, str(version), share), [])
                held.extend(filter(None, [served.models.get(version.number)]))
        return [
            LoadedModel(
                reference=reference,
                model=version,
                role=role,
                share=share,
                methods=sorted({model.method for model in held}),
                memory=_size(held),
            )
            for (reference, role, version, share), held in models.items()
        ]

    def may_show(self, version: str) -> bool:
        """Whether callers may hear of an exact version. This needs no database."""
        routes = (served.route for served in self._served.copy().values())
        return (
            not self._exposed
            or Reference.parse(version).name in self._whole_names()
            or any(str(each) == version for route in routes for each in route.roles.values())
        )

    def _expose(self, reference: str) -> str:
        """What to ask the registry for, if the reference is one that this server serves."""
        wanted = Reference.parse(reference)
        if not self._exposed or wanted.name in self._whole_names() or wanted in self._exposed:
            return reference
        same_name = [each for each in self._exposed if each.name == wanted.name]
        if same_name and wanted == Reference(wanted.name):
            return str(same_name[0])
        if same_name and reference in self._named_versions():
            return reference
        raise NotFoundError(f"{reference} is not served here; this server has {listing(self._exposed)}")

    def _whole_names(self) -> set[str]:
        return {each.name for each in self._exposed if each == Reference(each.name)}

    def _named_versions(self) -> set[str]:
        named: set[str] = set()
        for each in self._exposed:
            with suppress(NotFoundError):
                if each != Reference(each.name):
                    named.update(map(str, self.route(str(each)).answering))
        return named

    def _load_what_works(self, route: Route, operation: AnyOperation) -> Served:
        """Load the route. If its canary fails, serve the stable version; the follower retries."""
        stable = self._load(
            Route(route.stable, default_tta=route.default_tta) if route.canary else route, operation
        )
        with suppress(CnnregError):
            return self._load(route, operation) if route.canary else stable
        return stable

    def _load(self, route: Route, operation: AnyOperation) -> Served:
        models = {route.stable.number: self._load_version(as_routed(route.stable, route), operation)}
        if route.canary:
            # An operation that doesn't suit the canary stays with the stable version.
            with suppress(UsageError):
                models[route.canary.number] = self._load_version(as_routed(route.canary, route), operation)
        return Served(route, models)

    def _load_version(self, version: Version, operation: AnyOperation) -> Model:
        while True:
            try:
                with self._loading():
                    model: Model = operation.load(self._engine, version, self.registry.file)
                    operation.warm_up(self._engine, model)
                return model
            except UsageError:
                raise
            except Exception as error:
                if not (isinstance(error, OutOfMemoryError) and self._unload_one()):
                    metrics.LOAD_FAILURES.labels(str(version), type(error).__name__).inc()
                    raise

    def _evict(self) -> None:
        """Unload until the rest fit, but spare the entry that was used last."""
        while len(self._served) > MAX_ENTRIES or self.memory > self.budget:
            newest = max((each.used for each in self._served.copy().values()), default=0)
            if not self._unload_one(before=newest):
                return

    def _unload_one(self, before: float = math.inf) -> bool:
        """The least recently used. Its graphs go once no other entry or batch uses them."""
        entries = self._served.copy().items()
        ages = {key: each.used for key, each in entries if key not in self._pinned and each.used < before}
        if ages:
            oldest = min(ages, key=ages.__getitem__)
            self._served.pop(oldest, None)
            log.info("unloaded", extra={"reference": oldest[0]})
        return bool(ages)

    def _follow(self) -> None:
        """Poll each reference on its own, so that one that fails or loads slowly holds up no other."""
        while True:
            time.sleep(POLL_SECONDS)
            self._evict()  # a graph may have gained a session under load
            if references := {reference for reference, _ in self._served.copy()}:
                self._routes.refresh()
            for reference in references:
                try:
                    self._poll(reference)
                    self._outages.pop(reference, None)
                except Exception as error:
                    metrics.REGISTRY_ERRORS.inc()
                    if str(error) not in self._outages.values():
                        details = {"reference": reference, "error": str(error)}
                        log.warning("can't follow the registry; still serving", extra=details)
                    self._outages[reference] = str(error)

    def _poll(self, reference: str) -> None:
        entries = {key: served.route for key, served in self._served.copy().items() if key[0] == reference}
        try:
            route = self._wanted[reference] = self._routes.route(self._expose(reference))
        except NotFoundError:
            self._wanted.pop(reference, None)
            for key in entries:
                self._served.pop(key, None)
            return
        stale = [key for key, served in entries.items() if not _alike(served, route)]
        if stale and time.monotonic() >= self._retry_at.get((reference, route), 0):
            self._retry_at[reference, route] = math.inf
            threading.Thread(
                target=self._swap, args=(reference, route, stale), name="swap", daemon=True
            ).start()

    def _swap(self, reference: str, route: Route, stale: list[Key]) -> None:
        details, fresh = {"reference": reference, "model": describe(route)}, dict[Key, Served]()
        if route.shadow:
            details["shadow"] = f"{route.shadow} on {route.share:g}%"
        try:
            for key in stale:
                with suppress(UsageError):
                    fresh[key] = self._load(route, key[1])
        except Exception as error:
            self._retry_at[reference, route] = time.monotonic() + RETRY_SECONDS
            log.error("can't load; the old version stays", extra={**details, "error": str(error)})
            return
        if self._wanted.get(reference) == route:  # it may have moved on during the load
            for key in stale:
                if key in fresh and (old := self._served.get(key)):
                    self._served[key] = Served(route, fresh[key].models, old.used)
                else:  # an operation that doesn't suit the new version goes, so that its callers learn why
                    self._served.pop(key, None)
            self._evict()
            log.info("swapped", extra=details)
        del self._retry_at[reference, route]


def _size(models: Iterable[Model]) -> int:
    return sum(network.size for network in {network for model in models for network in model.networks})


def _alike(served: Route, wanted: Route) -> bool:
    """Whether the routes are equal, and no version has been tuned in between."""
    pairs = zip(served.roles.values(), wanted.roles.values(), strict=True)
    return served == wanted and all(old.thresholds == new.thresholds for old, new in pairs)
