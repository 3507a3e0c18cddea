"""Where a run happens: one device, or one in each of the processes that `torchrun` started."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from cnnreg.errors import UnavailableError, UsageError, first_line
from cnnreg.service.inference.devices import choose_devices

# The processes first meet after reading every image, which one machine may finish long before another.
_PATIENCE = timedelta(hours=6)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone reports, keeps checkpoints and registers."""
        return self.rank == 0

    @property
    def low_precision(self) -> torch.dtype | None:
        if self.device.type != "cuda":
            return None
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def wait(self) -> None:
        """Until the device has done all that is queued."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def sum(self, values: Tensor) -> Tensor:
        values = values.clone()
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def from_leader[Value](self, value: Value) -> Value:
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, src=0)
        return box[0]


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Queue the copy. A plain one would wait for all the device's earlier work, and then leave it idle."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


@contextmanager
def join(device: str) -> Iterator[World]:
    size = int(os.getenv("WORLD_SIZE", "1"))
    chosen = _choose(device, size)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
        torch.backends.cudnn.benchmark = True
    if size == 1:
        yield World(chosen)
        return
    distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield World(chosen, distributed.get_rank(), size)
    finally:
        distributed.destroy_process_group()


def _choose(device: str, processes: int) -> torch.device:
    if not (named := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)):
        raise UsageError(f"there is no device {device!r}; give auto, cpu, cuda or cuda:N")
    if device == "auto" and not torch.cuda.is_available():
        device = choose_devices(device)[0]  # which tells a GPU that torch can't use from none
    if device == "cpu":
        return torch.device("cpu")
    if named[1] and processes > 1:
        raise UsageError("under torchrun each process takes its own GPU; give --device cuda")
    index, count = int(named[1] or os.getenv("LOCAL_RANK", "0")), torch.cuda.device_count()
    if 0 < count <= index:
        raise UnavailableError(f"torch finds {count} GPUs, so there is no cuda:{index}; try --device cpu")
    try:  # torch also counts GPUs whose driver or architecture is too old for it
        torch.ones(1, device=f"cuda:{index}").item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        cause = first_line(error)
        raise UnavailableError(f"torch can't use cuda:{index} ({cause}); try --device cpu") from None
    return torch.device("cuda", index)
