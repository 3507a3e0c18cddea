"""What a registry answers with."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

import msgspec

from cnnreg.registry.manifest import Manifest

Role = Literal["stable", "canary", "shadow"]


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
    """Where a reference leads now: to `stable`. A canary answers `share` percent of images in its place.

    A shadow is run on that share too, but answers none. A route never has both.
    """

    stable: Version
    canary: Version | None = None
    share: float = 0
    shadow: Version | None = None
    default_tta: str | None = None  # for callers who name no protocol

    @property
    def answering(self) -> list[Version]:
        return [self.stable, self.canary] if self.canary else [self.stable]

    @property
    def roles(self) -> dict[Role, Version]:
        roles: dict[Role, Version | None] = {
            "stable": self.stable,
            "canary": self.canary,
            "shadow": self.shadow,
        }
        return {role: version for role, version in roles.items() if version}

    def pick(self, image: bytes) -> Version:
        """Choose the stable version or the canary by the image's hash, and so alike in every process.

        Raising the share only adds to the canary's images.
        """
        if self.canary is None:
            return self.stable
        lot = int.from_bytes(hashlib.sha256(image).digest()[:4]) / 2**32
        return self.canary if lot < self.share / 100 else self.stable


class Accuracy(msgspec.Struct, frozen=True):
    """The gist of an evaluation, or without `data`, of the images that training held out."""

    top1: float
    balanced_accuracy: float | None = None
    images: int | None = None
    tta: str | None = None
    data: str | None = None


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
    shadows: dict[str, float] = {}  # as `canaries`
    note: str | None = None
    accuracy: Accuracy | None = None  # the newest

    @property
    def alias_labels(self) -> list[str]:
        """Name the version's aliases. A candidate's carry its share, so a plain name marks a stable one."""
        candidates = {"canary": self.canaries, "shadow": self.shadows}
        shared = (
            f"{alias} ({share:g}% {role})"
            for role, each in candidates.items()
            for alias, share in each.items()
        )
        return [*self.aliases, *shared]

    def __str__(self) -> str:
        return f"{self.name}:{self.number}"


class Attachment(msgspec.Struct, frozen=True):
    """Something measured on a version after it was made."""

    kind: str
    created: datetime
    result: dict[str, Any]
