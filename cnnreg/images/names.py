"""File names, for code that lists folders and archives. A file's format comes from its content."""

import os
import re

EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".avifs"}
    | {".heic", ".heif", ".hif", ".tif", ".tiff", ".bmp", ".gif"}
)

_JUNK = frozenset(
    {".ds_store", "__macosx", ".appledouble", ".spotlight-v100", ".fseventsd", ".trashes", "icon\r"}
    | {"thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
    | {"@eadir", ".thumbnails", ".directory", ".ipynb_checkpoints", ".git"}
)
_JUNK_PART = re.compile(rf"/(?:\._|\.trash-|(?:{'|'.join(map(re.escape, sorted(_JUNK)))})(?:/|\Z))")


def has_image_extension(name: str) -> bool:
    return name[name.rfind(".") :].lower() in EXTENSIONS


def is_junk(path: str | os.PathLike[str]) -> bool:
    """Whether a system or tool left this file, or a folder on its path, among the user's own.

    Give the path from the folder or archive being listed.
    """
    return _JUNK_PART.search("/" + os.fspath(path).lower()) is not None
