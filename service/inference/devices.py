"""Which devices there are, and what `--device` means."""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cnnreg.errors import UnavailableError, UsageError, listing
from cnnreg.service.inference.backend import Backend

_USE_THE_CPU = "pass --device cpu to run without it"


def usable_cores() -> int:
    """Those that this process may run on, or fewer under a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no cgroup, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def wake_without_preempting() -> None:
    """Let a busy core finish its turn before a woken thread runs, so that messages are handled together."""
    with suppress(AttributeError, OSError):  # not Linux, or a sandbox
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def choose_devices(option: str = "auto") -> list[str]:
    """`cpu` or `cuda:N`, for each engine to start. `cuda` names every GPU; a list may repeat one."""
    if not re.fullmatch(r"auto|cuda|cpu(,cpu)*|cuda:\d+(,cuda:\d+)*", option):
        raise UsageError(f"there is no device {option!r}; give auto, cpu, cuda or cuda:N")
    if option == "auto":
        option = "cuda" if _gpu_is_present() else "cpu"
    if option.startswith("cpu"):
        return option.split(",")
    gpus = [f"cuda:{index}" for index in range(_count_gpus())]
    chosen = gpus if option == "cuda" else option.split(",")
    if missing := set(chosen) - set(gpus):
        raise UsageError(f"there is no device {listing(missing)}; the GPUs are {listing(gpus)}")
    return chosen


def open_backend(
    device: str = "auto",
    cores: int | None = None,
    *,
    for_load: bool = True,
    on_fallback: Callable[[int], None] = lambda _: None,
) -> Backend:
    """The first device that the option names. Turn `for_load` off for a few images: graphs open sooner."""
    kind, _, index = choose_devices(device)[0].partition(":")
    cores = cores or usable_cores()
    if kind == "cpu":
        from cnnreg.service.inference.cpu import CpuBackend

        return CpuBackend(cores, for_load=for_load)
    try:
        from cnnreg.service.inference.cuda.backend import CudaBackend

        return CudaBackend(int(index), cores, on_fallback)
    except Exception as error:
        raise _unusable(error) from error


def _gpu_is_present() -> bool:
    """Judged without CUDA, which can't tell a broken GPU from none."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    through_wsl = Path("/usr/lib/wsl/lib/libcuda.so.1").exists()
    return not hidden and (through_wsl or any(Path("/dev").glob("nvidia[0-9]*")))


def _count_gpus() -> int:
    try:
        import cupy

        return int(cupy.cuda.runtime.getDeviceCount())
    except Exception as error:
        raise _unusable(error) from error


def _unusable(error: Exception) -> UnavailableError:
    return UnavailableError(f"the GPU can't be used ({' '.join(str(error).split())}); {_USE_THE_CPU}")
