"""File names, for code that lists folders and archives. A file's format comes from its content."""

import os

EXTENSIONS = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".avifs"}
    | {".heic", ".heif", ".hif", ".tif", ".tiff", ".bmp", ".gif"}
)

_JUNK = frozenset(
    {".ds_store", "__macosx", ".appledouble", ".spotlight-v100", ".fseventsd", ".trashes", "icon\r"}
    | {"thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"}
    | {"@eadir", ".thumbnails", ".directory", ".ipynb_checkpoints", ".git"}
)


def is_junk(path: str | os.PathLike[str]) -> bool:
    """Whether a system or tool left this file, or a folder on its path, among the user's own.

    Give the path from the folder or archive being listed.
    """
    parts = os.fspath(path).lower().split("/")
    return any(part in _JUNK or part.startswith(("._", ".trash-")) for part in parts)
