"""Published weights: from a cache where they can be, else downloaded. Their hash is always checked."""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import httpx
import platformdirs
from filelock import FileLock
from tqdm import tqdm

from cnnreg.converters.published import HUB, PublishedFile
from cnnreg.errors import IntegrityError, UnavailableError, UsageError
from cnnreg.registry.blobs import measure_file

CONNECT_TIMEOUT_S = 5
READ_TIMEOUT_S = 30


def fetch(
    files: Sequence[PublishedFile], mirror: str | None = None, cache: Path | None = None
) -> tuple[PublishedFile, Path, str]:
    """One of `files`, which hold the same weights: which it is, a local copy, and that copy's SHA-256."""
    cache = cache or Path(
        os.getenv("CNNREG_WEIGHTS_CACHE") or platformdirs.user_cache_path("cnnreg") / "weights"
    )
    if found := _cached(files, cache) or _cached(files, _torch_cache()):
        return found
    sources = _sources(files, mirror or os.getenv("CNNREG_MIRROR"))
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f".{files[0].filename}.lock"):
        if found := _cached(files, cache):  # by whoever held the lock
            return found
        failures = []
        for file, url in sources.items():
            try:
                return file, cache / file.filename, _download(url, file, cache)
            # The last two come of proxies: socks5:// needs an extra, and GNOME's socks:// is unknown.
            except (httpx.HTTPError, httpx.InvalidURL, ImportError, ValueError) as error:
                failures.append(f"{_shown(url)} ({_reason(error)})")
                if not isinstance(error, httpx.HTTPStatusError):
                    break
    raise UnavailableError(f"could not download {' or '.join(failures)}")


def _cached(files: Sequence[PublishedFile], folder: Path) -> tuple[PublishedFile, Path, str] | None:
    for file in files:
        path = folder / file.filename
        if path.is_file() and file.matches(sha256 := measure_file(path).sha256):
            return file, path, sha256
    return None


def _torch_cache() -> Path:
    """Where torchvision keeps what it has downloaded; asking torch would mean importing it."""
    home = os.getenv("TORCH_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "torch")
    return Path(home).expanduser() / "hub" / "checkpoints"


def _sources(files: Sequence[PublishedFile], mirror: str | None) -> dict[PublishedFile, str]:
    if not mirror:
        return {files[0]: files[0].url.replace(HUB, (os.getenv("HF_ENDPOINT") or HUB).rstrip("/"))}
    if not mirror.lower().startswith(("http://", "https://")):
        raise UsageError("--mirror must start with https:// or http://; for a folder, use --weights-cache")
    return {file: f"{mirror.rstrip('/')}/{file.filename}" for file in files}


def _download(url: str, file: PublishedFile, folder: Path) -> str:
    partial, digest = folder / f".{file.filename}.partial", hashlib.sha256()
    patience = os.getenv("HF_HUB_DOWNLOAD_TIMEOUT", "") if "/resolve/" in url else ""
    timeout = httpx.Timeout(
        int(patience) if patience.isdecimal() else READ_TIMEOUT_S, connect=CONNECT_TIMEOUT_S
    )
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=timeout) as response:
            response.raise_for_status()
            with partial.open("wb") as sink, _progress(file, response) as progress:
                for chunk in response.iter_bytes():
                    sink.write(chunk)
                    digest.update(chunk)
                    progress.update(len(chunk))
        if not file.matches(digest.hexdigest()):
            raise IntegrityError(
                f"{_shown(url)} is not the published file: its SHA-256 starts {digest.hexdigest()[:8]}, "
                f"not {file.sha256[:8]}"
            )
        partial.replace(folder / file.filename)
    finally:
        partial.unlink(missing_ok=True)
    return digest.hexdigest()


def _progress(file: PublishedFile, response: httpx.Response) -> "tqdm[None]":
    return tqdm(
        iterable=(),
        desc=f"Downloading {file.filename}",
        total=int(response.headers.get("content-length", 0)),
        unit="B",
        unit_scale=True,
        mininterval=0.1 if sys.stderr.isatty() else 10,
    )


def _reason(error: Exception) -> str:
    if isinstance(error, httpx.HTTPStatusError):
        return f"HTTP {error.response.status_code}"
    return str(error) or type(error).__name__


def _shown(url: str) -> str:
    """Without any user name and password."""
    return re.sub(r"(?<=://).*@", "", url)
