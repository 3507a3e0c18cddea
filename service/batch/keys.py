"""Finding the keys of a bucket that match a glob, in few requests."""

import re
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fsspec.utils import glob_translate

from cnnreg.service.batch.storage import WILDCARD, Stat, glob_depth, glob_levels

KEPT_MATCHES = 20_000  # about 6 MB
_LAST_CHARACTER = "\U0010ffff"


class _Page(NamedTuple):
    matches: list[tuple[str, Stat]]
    rest: dict[str, str] | None  # the options that ask for the next page


class KeySearch:
    """The matching objects below `prefix`, in order. `request(**options)` is S3's ListObjectsV2.

    It keeps the first pages' matches, so that counting a job's images doesn't list them a second time.
    """

    def __init__(self, request: Callable[..., Any], prefix: str, pattern: str) -> None:
        self._request, self._prefix = request, prefix
        self._matches = re.compile(glob_translate(pattern)).match
        self._levels, self._depth = glob_levels(pattern), glob_depth(pattern)
        self._options = {"Prefix": prefix + WILDCARD.split(pattern)[0]}
        if self._depth == 1:
            self._options["Delimiter"] = "/"
        self._pages: list[_Page] = []
        self._room, self._fetching = KEPT_MATCHES, threading.Lock()

    def __iter__(self) -> Iterator[tuple[str, Stat]]:
        number, page = 0, _Page([], {})
        while page.rest is not None:
            page = self._kept(number, page.rest) or self._fetch(page.rest)
            yield from page.matches
            number += 1

    def _kept(self, number: int, position: dict[str, str]) -> _Page | None:
        """The page, fetched once for all threads. None if there is no room to keep it."""
        if number == len(self._pages):
            with self._fetching:
                if number == len(self._pages) and self._room > 0:
                    self._pages.append(self._fetch(position))
                    self._room -= 1 + len(self._pages[-1].matches)
        return self._pages[number] if number < len(self._pages) else None

    def _fetch(self, position: dict[str, str]) -> _Page:
        answer = self._request(**self._options, **position)
        found = [(each["Key"].removeprefix(self._prefix), each) for each in answer.get("Contents", ())]
        matches = [
            (name, Stat(each["Size"], etag(each)))
            for name, each in found
            if not each["Key"].endswith("/") and self._matches(name)
        ]
        if not answer["IsTruncated"]:
            return _Page(matches, None)
        # Asking for each subfolder by itself would take a request for each, however small they are.
        if found and (folder := self._folder_without_matches(last := found[-1][0])):
            return _Page(matches, {"StartAfter": self._prefix + max(last, folder + _LAST_CHARACTER)})
        return _Page(matches, {"ContinuationToken": answer["NextContinuationToken"]})

    def _folder_without_matches(self, name: str) -> str | None:
        """The outermost folder of this name in which nothing can match."""
        folders = name.split("/")[:-1]
        for depth, (folder, level) in enumerate(zip(folders, self._levels, strict=False), 1):
            if depth == self._depth or not level.match(folder):
                return "/".join(folders[:depth]) + "/"
        return None


def etag(found: Any) -> str:
    return str(found["ETag"]).strip('"')
