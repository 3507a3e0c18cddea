"""Finding the keys of a bucket that match a glob, in few requests."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from fsspec.utils import glob_translate

from cnnreg.service.batch.storage import WILDCARD, Stat, glob_depth, glob_levels

_LAST_CHARACTER = "\U0010ffff"


def matching_keys(request: Callable[..., Any], prefix: str, pattern: str) -> Iterator[tuple[str, Stat]]:
    """The matching objects below `prefix`, in order. `request(**options)` is S3's ListObjectsV2."""
    matches = re.compile(glob_translate(pattern)).match
    options = {"Prefix": prefix + WILDCARD.split(pattern)[0]}
    if glob_depth(pattern) == 1:
        options["Delimiter"] = "/"
    position: dict[str, str] = {}
    while True:
        page, name = request(**options, **position), ""
        for each in page.get("Contents", ()):
            name = each["Key"].removeprefix(prefix)
            if not each["Key"].endswith("/") and matches(name):
                yield name, Stat(each["Size"], etag(each))
        if not page["IsTruncated"]:
            return
        # Asking for each subfolder by itself would take a request for each, however small they are.
        if folder := _folder_without_matches(name, pattern):
            position = {"StartAfter": prefix + max(name, folder + _LAST_CHARACTER)}
        else:
            position = {"ContinuationToken": page["NextContinuationToken"]}


def _folder_without_matches(name: str, pattern: str) -> str | None:
    """The outermost folder of this name in which nothing can match."""
    folders = name.split("/")[:-1]
    for depth, (folder, level) in enumerate(zip(folders, glob_levels(pattern), strict=False), 1):
        if depth == glob_depth(pattern) or not level.match(folder):
            return "/".join(folders[:depth]) + "/"
    return None


def etag(found: Any) -> str:
    return str(found["ETag"]).strip('"')
