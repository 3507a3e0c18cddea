"""Where a run happens: one device, or one in each of the processes that `torchrun` started."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed

from cnnreg.errors import UnavailableError, UsageError

Value = TypeVar("Value")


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

    def sum(self, values: Tensor) -> Tensor:
        values = values.clone()
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def from_leader(self, value: Value) -> Value:
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, src=0)
        return box[0]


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
    distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
    try:
        yield World(chosen, distributed.get_rank(), size)
    finally:
        distributed.destroy_process_group()


def _choose(device: str, processes: int) -> torch.device:
    if not (named := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)):
        raise UsageError(f"there is no device {device!r}; give auto, cpu, cuda or cuda:N")
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if named[1] and processes > 1:
        raise UsageError("under torchrun each process takes its own GPU; give --device cuda")
    index, count = int(named[1] or os.getenv("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise UnavailableError(f"torch finds {count} GPUs, so there is no cuda:{index}; try --device cpu")
    return torch.device("cuda", index)
