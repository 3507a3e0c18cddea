"""The cache of prepared graphs: a graph's form for one kind of device, made once and kept by its digest."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import filelock
import msgspec
from platformdirs import user_cache_path

from cnnreg.errors import CnnregError
from cnnreg.registry.blobs import measure_file
from cnnreg.registry.manifest import Blob
from cnnreg.service.inference.backend import GraphFile

# The forms. Raise a number when the code that makes that form changes.
FOR_CPU, FOR_GPU = "winograd-2", "fp16-3"
COUNT = "multiply-adds-1"  # no graph, but a number in a file of this name
NORMALIZATION = "cnnreg.normalization"  # a key in the metadata of a GPU's form
SOFTMAX = "cnnreg.softmax"  # an output that a GPU's form adds
PREPARER = "cnnreg.service.inference.rewriting"
GRAPH, _INDEX = "graph.onnx", "files.json"
KEEP_SECONDS = 30 * 24 * 3600  # after an entry's last use


class PreparedGraph(NamedTuple):
    path: Path
    size: int  # bytes, weights included


def get(graph: GraphFile, form: str) -> PreparedGraph | None:
    """The graph's form, with its hashes checked. None if the graph would gain nothing."""
    try:
        entry = _folder() / f"{graph.digest}.{form}"
        with filelock.FileLock(entry / "lock"):  # so that several workers make it once
            if (files := _checked(entry)) is None:
                _trim(entry.parent)
                files = _make(graph, form, entry)
            os.utime(entry)
    except OSError as error:
        raise CnnregError(f"can't prepare a graph: {error}; check XDG_CACHE_HOME") from error
    return PreparedGraph(entry / GRAPH, sum(blob.size for blob in files.values())) if files else None


def multiply_adds(graph: GraphFile) -> int:
    """For one image. Counting reads the whole graph, so it is done like preparing, and kept like a form."""
    counted = get(graph, COUNT)
    assert counted is not None
    return int(counted.path.with_name(COUNT).read_text())


def _folder() -> Path:
    folder = user_cache_path("cnnreg") / "prepared"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(_private_folder().name)


@cache
def _private_folder() -> tempfile.TemporaryDirectory[str]:
    """For a read-only home, as in some containers."""
    return tempfile.TemporaryDirectory(prefix="cnnreg-")


def _checked(entry: Path) -> dict[str, Blob] | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        files = msgspec.json.decode((entry / _INDEX).read_bytes(), type=dict[str, Blob])
        if all(measure_file(entry / name) == blob for name, blob in files.items()):
            return files
    return None


def _make(graph: GraphFile, form: str, entry: Path) -> dict[str, Blob]:
    """In another process: here it would stall every call, and leave gigabytes in the heap."""
    # A folder of its own, as the preparer of a process that was killed may still be writing.
    with tempfile.TemporaryDirectory(dir=entry) as scratch:
        command = [sys.executable, "-P", "-m", PREPARER, form, graph.path, Path(scratch, GRAPH), graph.crop]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
            raise CnnregError(f"can't prepare a graph: {cause}")
        files = {path.name: measure_file(path.replace(entry / path.name)) for path in Path(scratch).iterdir()}
    (entry / _INDEX).write_bytes(msgspec.json.encode(files))
    return files


def _trim(folder: Path) -> None:
    for entry in folder.iterdir():
        with suppress(OSError):
            if entry.stat().st_mtime < time.time() - KEEP_SECONDS:
                shutil.rmtree(entry)
