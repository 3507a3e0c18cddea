"""Opening ONNX Runtime sessions."""

from pathlib import Path
from typing import Any

import onnxruntime as ort

from cnnreg.errors import CnnregError, first_line

CPU_PROVIDER = "CPUExecutionProvider"
_FATAL_ONLY = 4


def open_session(
    graph: Path | bytes,
    provider: str,
    settings: dict[str, str],
    threads: int,
    *,
    keep_memory: bool = False,
    entries: dict[str, str] | None = None,
    options: Any = None,
) -> Any:
    """A session on exactly this provider: ONNX Runtime would otherwise fall back to the CPU in silence.

    With `keep_memory` it is a little quicker, but holds on to the most that any batch has needed. Zero
    `threads` means one for each core.
    """
    options = options or ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY  # errors reach us as exceptions
    options.enable_mem_pattern = options.enable_cpu_mem_arena = keep_memory
    # A thread that spins while it waits takes a core from decoding, or from another batch.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for name, value in (entries or {}).items():
        options.add_session_config_entry(name, value)
    try:
        session = ort.InferenceSession(graph, options, [(provider, settings)], enable_fallback=0)
    except Exception as error:
        raise CnnregError(f"ONNX Runtime can't load the graph: {first_line(error)}") from error
    if session.get_providers()[0] != provider:
        raise CnnregError(f"ONNX Runtime can't load its {provider}; its own message above names the cause")
    return session
