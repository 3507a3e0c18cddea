"""Globs, and finding the keys of a bucket that match one in few requests."""

import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

WILDCARD = re.compile(r"[*?[]")
_LAST_CHARACTER = "\U0010ffff"


def compile_glob(pattern: str) -> re.Pattern[str]:
    """Turn a glob into a regular expression. Raises `ValueError` if a `**` is part of a name."""
    from fsspec.utils import glob_translate  # slow to import, and the registry rarely needs it

    return re.compile(glob_translate(pattern))


def glob_depth(pattern: str) -> int | None:
    """Count the levels of folders that a glob spans, if there is a limit."""
    return None if "**" in pattern else pattern.count("/") + 1


def glob_levels(pattern: str) -> list[re.Pattern[str]]:
    """Compile what a name must match at each level of folders, down to the first `**`."""
    return [compile_glob(part) for part in takewhile("**".__ne__, pattern.split("/"))]


def matching_keys(request: Callable[..., Any], prefix: str, pattern: str) -> Iterator[tuple[str, Any]]:
    """Yield each matching name below `prefix` in order, with its object. `request` is S3's ListObjectsV2."""
    matches = compile_glob(pattern).match
    options = {"Prefix": prefix + WILDCARD.split(pattern)[0]}
    if glob_depth(pattern) == 1:
        options["Delimiter"] = "/"
    position: dict[str, str] = {}
    while True:
        page, name = request(**options, **position), ""
        for each in page.get("Contents", ()):
            name = each["Key"].removeprefix(prefix)
            if not each["Key"].endswith("/") and matches(name):
                yield name, each
        if not page["IsTruncated"]:
            return
        # Asking for each subfolder by itself would take a request for each, however small they are.
        if folder := _folder_without_matches(name, pattern):
            position = {"StartAfter": prefix + max(name, folder + _LAST_CHARACTER)}
        else:
            position = {"ContinuationToken": page["NextContinuationToken"]}


def _folder_without_matches(name: str, pattern: str) -> str | None:
    """Find the outermost folder of this name in which nothing can match."""
    folders = name.split("/")[:-1]
    for depth, (folder, level) in enumerate(zip(folders, glob_levels(pattern), strict=False), 1):
        if depth == glob_depth(pattern) or not level.match(folder):
            return "/".join(folders[:depth]) + "/"
    return None
