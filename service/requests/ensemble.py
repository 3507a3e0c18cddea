"""What a reference means: one model, or several whose answers are averaged."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import msgspec

from cnnreg.errors import ConflictError, UsageError
from cnnreg.registry import Route, Version
from cnnreg.registry.references import members
from cnnreg.service.inference import protocols

MAX_MEMBERS = 8


@dataclass(frozen=True)
class Ensemble:
    """A route for each member of `a+b`. A plain reference has one."""

    routes: tuple[Route, ...]

    def __post_init__(self) -> None:
        _check_count(len(self.routes))
        first, *others = self.versions
        for other in others:
            if other.manifest.labels != first.manifest.labels:
                raise ConflictError(
                    f"{first} and {other} have different labels, so they can't form an ensemble"
                )

    @classmethod
    def resolve(cls, reference: str, route: Callable[[str], Route]) -> Self:
        return cls(tuple(map(route, member_references(reference))))

    @classmethod
    def of(cls, versions: Sequence[Version]) -> Self:
        return cls(tuple(map(Route, versions)))

    @cached_property
    def versions(self) -> tuple[Version, ...]:
        """The stable ones, each with the default protocol that its callers get."""
        return tuple(as_routed(route.stable, route) for route in self.routes)

    @cached_property
    def key(self) -> str:
        return routing_key(self.routes)

    @cached_property
    def has_canary(self) -> bool:
        return any(route.canary for route in self.routes)


def as_routed(version: Version, route: Route) -> Version:
    """A route's version, with the alias's default protocol in place of its own where that suits it."""
    if route.default_tta is None or route.default_tta not in protocols.suitable(version.manifest):
        return version
    return replace(
        version, manifest=msgspec.structs.replace(version.manifest, default_protocol=route.default_tta)
    )


def member_references(reference: str) -> list[str]:
    references = members(reference)
    _check_count(len(references))
    return references


def one_model(reference: str, action: str) -> str:
    first, *others = members(reference)
    if others:
        raise UsageError(f"an ensemble can't {action}; name one model")
    return first


def routing_key(routes: Iterable[Route]) -> str:
    """Equal for ensembles that route every image alike."""
    return "+".join(map(describe, routes))


def describe(route: Route) -> str:
    text = f"{route.stable}, and {route.canary} for {route.share:g}%" if route.canary else str(route.stable)
    return f"{text}, by {route.default_tta}" if route.default_tta else text


def _check_count(count: int) -> None:
    if count > MAX_MEMBERS:
        raise UsageError(f"an ensemble of {count} models is too large; the limit is {MAX_MEMBERS}")
