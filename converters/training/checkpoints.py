"""What a run keeps on disk: the state to resume from, and on request the weights of every epoch."""

import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from cnnreg.errors import ConflictError, InputError, NotFoundError
from cnnreg.registry import Version
from cnnreg.storage.atomic import publish

FORMAT = 1
_RUN_FILE = "run.json"


class Identity(NamedTuple):
    fingerprint: str  # covers all that shapes a run, so only the same run finds its checkpoint
    lineage: str  # the same but for the size of the steps, which may change after a divergence


@dataclass(frozen=True)
class Checkpoints:
    file: Path
    run: Identity
    epochs: Path | None
    inherited: Path | None  # another run's checkpoint, to start from

    @property
    def latest(self) -> Path | None:
        return self.file if self.file.exists() else self.inherited

    def load(self) -> dict[str, Any] | None:
        if self.latest is None:
            return None
        if (state := _read(self.latest)) is None:
            raise InputError(f"the checkpoint {self.latest} is damaged; delete it to start again")
        return state

    def save(self, state: Mapping[str, Any]) -> None:
        _write_whole(self.file, lambda file: torch.save({**state, **self.run._asdict()}, file))

    def keep_epoch(self, epoch: int, weights: Mapping[str, Tensor]) -> None:
        if self.epochs:
            content = safetensors.torch.save({key: value.contiguous() for key, value in weights.items()})
            _write_whole(self.epochs / f"epoch-{epoch:03}.safetensors", lambda file: file.write(content))

    def discard(self) -> None:
        self.file.unlink(missing_ok=True)


@contextmanager
def open_checkpoints(
    folder: Path, name: str, run: Identity, epochs: Path | None, inherited: Path | None
) -> Iterator[Checkpoints]:
    forerunner = _forerunner(inherited, run) if inherited else None
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / f"{name}-{run.fingerprint[:16]}.v{FORMAT}.pt"
    lock = FileLock(file.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ConflictError(f"another process is training this very run, at {file}; wait for it") from None
    try:
        if epochs:
            _claim(epochs, run.fingerprint, forerunner)
        yield Checkpoints(file, run, epochs, inherited)
    finally:
        lock.release()


def kept_epochs(folder: Path, version: Version) -> dict[int, Path]:
    """The weights that `--keep-epochs` left while this version trained, by epoch; 0 is the start."""
    if _owner(folder) is None:
        raise NotFoundError(f"{folder} holds no epochs; train with --keep-epochs {folder}")
    run = version.manifest.details.get("training", {}).get("run", version.manifest.fingerprint)
    if _owner(folder) != run:
        raise ConflictError(f"{folder} holds the epochs of another run than {version}'s")
    files = folder.glob("epoch-*.safetensors")
    return dict(sorted((int(file.stem.removeprefix("epoch-")), file) for file in files))


def _read(file: Path) -> dict[str, Any] | None:
    try:
        state = torch.load(file, "cpu", weights_only=True)
    except RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError:
        return None
    return state if isinstance(state, dict) else None


def _forerunner(file: Path, run: Identity) -> str:
    """The fingerprint of the run that left this checkpoint, if `run` can carry it on."""
    state = _read(file) or {}
    if "lineage" not in state:
        raise InputError(f"{file} is not a checkpoint that `cnnreg train` wrote")
    if state["lineage"] != run.lineage:
        raise ConflictError(
            f"{file} comes from other data or settings; with --resume, "
            "only rate, warm-up and max-gradient may change"
        )
    return str(state["fingerprint"])


def _claim(folder: Path, fingerprint: str, forerunner: str | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if _owner(folder) not in (None, fingerprint, forerunner):
        raise ConflictError(f"{folder} holds the epochs of another run; give --keep-epochs another folder")
    record = json.dumps({"format": FORMAT, "fingerprint": fingerprint}).encode()
    _write_whole(folder / _RUN_FILE, lambda file: file.write(record))


def _owner(folder: Path) -> str | None:
    try:
        return str(json.loads((folder / _RUN_FILE).read_bytes())["fingerprint"])
    except FileNotFoundError:
        return None
    except ValueError, LookupError, TypeError:
        return ""


def _write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """A kill leaves the old file or the new one, and the next run overwrites the partial one."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        write(file)
    publish(partial, path)
