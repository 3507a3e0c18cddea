"""What a registry answers with."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec

from cnnreg.registry.manifest import Manifest


@dataclass(frozen=True)
class Version:
    """Immutable and hashable, so it can key a cache."""

    name: str
    number: int
    manifest: Manifest = field(compare=False, repr=False)
    created: datetime
    # By protocol, the lead at which `tune` found that it may stop. They can change while a server runs.
    thresholds: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.name}:{self.number}"


@dataclass(frozen=True)
class Route:
    """Where a reference leads now: to `stable`, except for `share` percent of images."""

    stable: Version
    canary: Version | None = None
    share: float = 0
    # Compared, unlike the versions' own, so that a server sees a route change when they do.
    _thresholds: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        thresholds = [each.thresholds for each in (self.stable, self.canary) if each]
        object.__setattr__(self, "_thresholds", repr(thresholds))

    def pick(self, image: bytes) -> Version:
        """The same for the same bytes in every process. Raising the share only adds to the canary's."""
        if self.canary is None:
            return self.stable
        lot = int.from_bytes(hashlib.sha256(image).digest()[:4]) / 2**32
        return self.canary if lot < self.share / 100 else self.stable


class Summary(msgspec.Struct, frozen=True):
    """A version without its manifest."""

    name: str
    number: int
    network: str
    origin: str  # the kind of the manifest's origin
    trained: bool
    aliases: tuple[str, ...]  # those whose stable version this is
    canaries: dict[str, float]  # alias → the percentage that it sends here
    created: datetime
    deleted: datetime | None

    def __str__(self) -> str:
        return f"{self.name}:{self.number}"


class Attachment(msgspec.Struct, frozen=True):
    """Something measured on a version after it was made."""

    kind: str
    created: datetime
    result: dict[str, Any]
