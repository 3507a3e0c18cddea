"""How a server is set up."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path

from platformdirs import user_cache_path

from cnnreg.addresses import Address
from cnnreg.registry import Registry
from cnnreg.service.requests.access import Security

CHECK_SECONDS = 1.0  # between checks for a hang
LONGEST_WORK_SECONDS = 600.0  # after which a batch or a load counts as a hang, however busy it looks


@dataclass(frozen=True)
class HttpSettings:
    address: Address
    hosts: tuple[str, ...] = ()  # further names that it answers to
    origins: tuple[str, ...] = ()  # of other sites, whose pages may call


@dataclass(frozen=True)
class Settings:
    registry: Registry
    references: tuple[str, ...]  # none: every model, loaded on demand
    listen: Address
    devices: tuple[str, ...]
    cores: int
    frontends: int
    memory_budget: int | None  # bytes on each device; none for its usual
    security: Security
    http: HttpSettings | None = None
    metrics: Address | None = None
    log_level: str = "info"
    hang_seconds: float = 20.0
    # Which images have killed a worker. It is not in TMPDIR, where a cleaner may come.
    crash_folder: Path = field(
        default_factory=lambda: user_cache_path("cnnreg") / "crashes" / uuid.uuid4().hex
    )
    restarted: bool = False  # whether this process replaces one that died

    @property
    def url(self) -> str | None:
        """Where HTTP is served, if it is."""
        scheme = "https" if self.security.certificate else "http"
        return f"{scheme}://{self.http.address}" if self.http else None
