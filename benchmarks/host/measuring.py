"""CPU time, beside that of an empty gRPC handler. A machine's speed drifts, so the two take turns."""

import subprocess
import sys

import numpy as np
import psutil

from benchmarks import common
from benchmarks.load import measured_load

MODEL, GPU = "resnet50", "cuda:0"
REFERENCE_MICROSECONDS = 360  # of an empty handler, on the core that the targets are for
TURNS, TURN_SECONDS = 7, 2
# For each protocol: the device process's most microseconds for an image, and `score`'s least images a second.
TARGETS = {"center": (50, 12_000), "adaptive": (90, 9_000), "ten-crop": (120, 7_000)}


def cpu_seconds(*processes):
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


class Baseline:
    """A running empty server."""

    def __init__(self, files, seconds):
        self.files, self.seconds = files, seconds
        self._child = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.host.empty"], stdout=subprocess.PIPE, text=True
        )
        self.address = self._child.stdout.readline().strip()

    def scale(self):
        """How many times slower than the targets' core this one is, just now."""
        process = psutil.Process(self._child.pid)
        return self._microseconds(self.address, MODEL, "", self.files, [process])[0] / REFERENCE_MICROSECONDS

    def beside(self, *load):
        """For each process, its CPU for one call under load, in microseconds of the targets' core."""
        return self.scaled(lambda: self._microseconds(*load))

    def scaled(self, measure):
        """The median of some times, each against the empty handler's right after it."""
        return np.median([measure() / self.scale() for _ in range(TURNS)], axis=0)

    def close(self):
        self._child.kill()
        self._child.communicate()

    def _microseconds(self, address, model, tta, files, processes):
        calls, used = measured_load(address, model, tta, files, TURN_SECONDS, lambda: cpu_seconds(*processes))
        return 1e6 * used / calls


def at_most(title, found, target):
    common.print_row(title, float(found), f"≤ {target:,.4g}", common.verdict(found <= target))


def at_least(title, found, target):
    common.print_row(title, float(found), f"≥ {target:,.5g}", common.verdict(found >= target))
