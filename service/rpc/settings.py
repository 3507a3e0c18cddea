"""How a server is set up."""

from dataclasses import dataclass

from cnnreg.addresses import Address
from cnnreg.registry import Registry
from cnnreg.service.requests.access import Security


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
    metrics: Address | None = None
    log_level: str = "info"
    restarted: bool = False  # whether this process replaces one that died
