"""Published weights: from a cache where they can be, else downloaded. Their hash is always checked."""

import os
import random
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import httpx
import huggingface_hub as hub
import platformdirs
import tenacity
from filelock import FileLock
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from tqdm import tqdm

from cnnreg.converters.published import PublishedFile
from cnnreg.errors import CnnregError, IntegrityError, UnavailableError, UsageError
from cnnreg.registry.blobs import measure_file

CONNECT_TIMEOUT_S = 5
READ_TIMEOUT_S = 30
ATTEMPTS = 5
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 60
_STATUS_ERRORS = (httpx.HTTPStatusError, HfHubHTTPError)


def fetch(
    files: Sequence[PublishedFile], mirror: str | None = None, cache: Path | None = None
) -> tuple[PublishedFile, Path, str]:
    """One of `files`, which hold the same weights: which it is, a local copy, and that copy's SHA-256."""
    cache = cache or Path(
        os.getenv("CNNREG_WEIGHTS_CACHE") or platformdirs.user_cache_path("cnnreg") / "weights"
    )
    if found := _cached(files, cache):
        return found
    mirror = mirror or os.getenv("CNNREG_MIRROR")
    if mirror and not mirror.lower().startswith(("http://", "https://")):
        raise UsageError("--mirror must start with https:// or http://; for a folder, use --weights-cache")
    if not mirror and hub.is_offline_mode():
        raise UnavailableError(f"{files[0].filename} is not in {cache}, and HF_HUB_OFFLINE forbids downloads")
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f".{files[0].filename}.lock"):
        if found := _cached(files, cache):  # by whoever held the lock
            return found
        failures = []
        kind: type[CnnregError] = UnavailableError
        for file in files:
            url = f"{mirror.rstrip('/')}/{file.filename}" if mirror else _address(file)
            try:
                return file, cache / file.filename, _download(file, url, cache, from_hub=not mirror)
            # Two HTTP clients, their proxies and the hub's storage have no base of errors in common.
            except Exception as error:
                failures.append(f"{_shown(url)} ({_reason(error)})")
                kind = IntegrityError if isinstance(error, IntegrityError) else kind
    raise kind(f"could not download {' or '.join(failures)}")


def _cached(files: Sequence[PublishedFile], cache: Path) -> tuple[PublishedFile, Path, str] | None:
    for file in files:
        for path in _copies(file, cache):
            if path.is_file() and file.matches(sha256 := measure_file(path).sha256):
                return file, path, sha256
    return None


def _copies(file: PublishedFile, cache: Path) -> Iterator[Path]:
    """Where this program, torchvision and timm keep the file. Asking torch would mean importing it."""
    yield cache / file.filename
    torch_home = os.getenv("TORCH_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "torch")
    yield Path(torch_home).expanduser() / "hub" / "checkpoints" / file.filename
    if file.on_hub:
        found = hub.try_to_load_from_cache(file.on_hub.model, file.on_hub.path, revision=file.on_hub.commit)
        if isinstance(found, str):
            yield Path(found)


def _address(file: PublishedFile) -> str:
    if file.on_hub:  # at HF_ENDPOINT, if that is set
        return hub.hf_hub_url(file.on_hub.model, file.on_hub.path, revision=file.on_hub.commit)
    return file.url


def _download(file: PublishedFile, url: str, cache: Path, from_hub: bool) -> str:
    """Put the file in the cache, and return its SHA-256. Only a killed process leaves a part behind."""
    work = cache / f".{file.filename}.download"
    work.mkdir(exist_ok=True)
    retrying = tenacity.Retrying(
        retry=_may_pass,
        wait=_pause,
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        reraise=True,
    )
    try:
        if from_hub and file.on_hub:
            model, commit, name = file.on_hub
            path = Path(retrying(lambda: hub.hf_hub_download(model, name, revision=commit, local_dir=work)))
        else:
            path = work / file.filename
            inherited = path.exists()
            retrying(_append_rest, url, path)
            if inherited and not file.matches(measure_file(path).sha256):  # the old part may be at fault
                path.unlink()
                retrying(_append_rest, url, path)
        if not file.matches(sha256 := measure_file(path).sha256):
            raise IntegrityError(
                f"not the published file: its SHA-256 starts {sha256[:8]}, not {file.sha256[:8]}"
            )
        path.replace(cache / file.filename)
    finally:
        shutil.rmtree(work, ignore_errors=True)
    return sha256


def _append_rest(url: str, path: Path) -> None:
    """Download what `path` still lacks, or all of it from a server that takes no ranges."""
    have = path.stat().st_size if path.exists() else 0
    headers = {"Accept-Encoding": "identity", **({"Range": f"bytes={have}-"} if have else {})}
    timeout = httpx.Timeout(READ_TIMEOUT_S, connect=CONNECT_TIMEOUT_S)
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
        if have and response.status_code == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # it lacks nothing
        response.raise_for_status()
        have = have if response.status_code == httpx.codes.PARTIAL_CONTENT else 0
        with path.open("ab" if have else "wb") as sink, _progress(path.name, have, response) as progress:
            for chunk in response.iter_bytes():
                progress.update(sink.write(chunk))


def _may_pass(state: tenacity.RetryCallState) -> bool:
    """Whether to try again. The hub's client does so itself, but for a server's error during the transfer."""
    error = state.outcome and state.outcome.exception()
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return state.attempt_number > 1  # a machine with no network hears so at once
    if isinstance(error, _STATUS_ERRORS):
        status = error.response.status_code
        return status >= 500 or (status in (408, 429) and isinstance(error, httpx.HTTPStatusError))
    return isinstance(error, httpx.ReadError | httpx.ReadTimeout | httpx.RemoteProtocolError)


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    asked = error.response.headers.get("Retry-After", "") if isinstance(error, _STATUS_ERRORS) else ""
    usual = tenacity.wait_exponential(FIRST_PAUSE_S)(state) * random.uniform(1, 2)
    return min(float(asked) if asked.isdecimal() else usual, LONGEST_PAUSE_S)


def _progress(filename: str, have: int, response: httpx.Response) -> tqdm[None]:
    return tqdm(
        iterable=(),
        desc=f"Downloading {filename}",
        initial=have,
        total=have + int(response.headers.get("content-length", 0)),
        unit="B",
        unit_scale=True,
        mininterval=0.1 if sys.stderr.isatty() else 10,
    )


def _reason(error: BaseException) -> str:
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:  # the hub's word for any failure
        error = error.__cause__
    if isinstance(error, _STATUS_ERRORS):
        return f"HTTP {error.response.status_code}"
    return _shown(str(error).partition("\n")[0]) or type(error).__name__


def _shown(url: str) -> str:
    """Without any user name and password."""
    return re.sub(r"(?<=://).*@", "", url)
