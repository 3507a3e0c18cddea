"""How a server is set up."""

from dataclasses import dataclass

from cnnreg.addresses import Address
from cnnreg.registry import Registry
from cnnreg.service.requests.access import Security

CHECK_SECONDS = 1.0  # between checks for a hang
LONGEST_WORK_SECONDS = 600.0  # after which a batch or a load counts as a hang, however busy it looks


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
    hang_seconds: float = 20.0
    restarted: bool = False  # whether this process replaces one that died
