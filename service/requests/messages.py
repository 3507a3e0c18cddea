"""All that passes between a device's process and those that feed it. Each message travels with a number.

A request's replies have its number. The last is an error, `Results` marked as last, or the type named here.
"""

from typing import NamedTuple

from cnnreg.errors import CnnregError
from cnnreg.records import DeviceStatus
from cnnreg.registry import Version
from cnnreg.service.inference.backend import Capacity
from cnnreg.service.inference.batches import ImageBatch
from cnnreg.service.requests.arena import PackedImages
from cnnreg.service.requests.ensemble import Ensemble
from cnnreg.service.requests.operations import AnyOperation, Classify, ModelInfo
from cnnreg.service.requests.traffic import Counts, VersionRole


class Hello(NamedTuple):
    """The device's first message."""

    capacity: Capacity


class Resolve(NamedTuple):
    """Replied to with an `Ensemble`."""

    reference: str


class ListVersions(NamedTuple):
    """Replied to with a list of the registry's `Summary`."""


class GetStatus(NamedTuple):
    """Replied to with `WorkerStatus`."""


class WorkerStatus(NamedTuple):
    device: DeviceStatus
    traffic: dict[VersionRole, Counts]


class Load(NamedTuple):
    """Replied to with `Ready`."""

    reference: str
    operation: AnyOperation


class Ready(NamedTuple):
    ensemble: Ensemble
    models: list[dict[int, ModelInfo]]  # for each member, its loaded versions by number


class Run(NamedTuple):
    """Replied to with `Results`, as they come."""

    images: PackedImages
    operation: AnyOperation
    # The rest is for a server, where models come and go.
    reference: str = ""
    ensemble: str = ""  # the key of the one that the sender knows
    numbers: tuple[int, ...] = ()  # each member's version
    calls: int = 1  # that travel together


class Cancel(NamedTuple):
    """Of the `Run` with the same number."""

    rows: list[int] | None = None


class RunShadow(NamedTuple):
    """From a worker to its shadow process, without a number. Replied to with a list of `Results`."""

    version: Version
    operation: Classify
    images: ImageBatch


class StaleError(CnnregError):
    """The reply to a `Run` whose reference has moved, or been unloaded, since the sender's `Load`."""


Request = Resolve | ListVersions | GetStatus | Load | Run
