"""The GPU memory that networks may take, and what happens when it runs out."""

import threading
from collections.abc import Callable
from contextlib import suppress

import onnxruntime as ort

from cnnreg.service.inference.backend import OutOfMemoryError

PROVIDER = "CUDAExecutionProvider"
CARD_SHARE = 0.75  # by default; the rest is for decoded images and the libraries
SESSION_ENTRIES = {
    "session.use_env_allocators": "1",
    # Weights are uploaded off the compute stream, so never into memory that a queued batch may still use.
    "session.use_device_allocator_for_initializers": "1",
}


class NetworkMemory:
    """Half of `limit` is for the graphs' weights, which whoever loads them must keep to.

    The other half bounds one arena, in which all sessions work. They queue their batches on one stream, so
    each can reuse all of it.
    """

    def __init__(self, index: int, card_bytes: int) -> None:
        self.limit = int(CARD_SHARE * card_bytes)  # until the first session opens
        self.make_room: Callable[[], bool] = lambda: False
        self._index, self._registered, self._lock = index, False, threading.Lock()
        self._usual, self._shrinking = ort.RunOptions(), ort.RunOptions()
        self._usual.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{index}")

    def register(self) -> None:
        with self._lock:
            if not self._registered:
                kinds = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, self._index, ort.OrtMemType.DEFAULT
                # It grows by what is asked, not by powers of two.
                arena = ort.OrtArenaCfg({"arena_extend_strategy": 1, "max_mem": self.limit // 2})
                options = {"device_id": str(self._index)}
                ort.create_and_register_allocator_v2(
                    PROVIDER, ort.OrtMemoryInfo("Cuda", *kinds), options, arena
                )
                self._registered = True

    def attempt[Result](self, run: Callable[[ort.RunOptions], Result]) -> Result:
        """Run a batch. Short of memory, give back the arena's idle pieces, and then unload idle models."""
        with suppress(OutOfMemoryError):
            return run(self._usual)
        while True:
            with suppress(OutOfMemoryError):
                return run(self._shrinking)  # which it does at the end, even of a run that fails
            try:
                return run(self._usual)
            except OutOfMemoryError:
                if not self.make_room():
                    raise
