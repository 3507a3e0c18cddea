"""Serves the console's own files."""

from functools import cache
from pathlib import Path

from starlette.responses import Response

from cnnreg.errors import NotFoundError
from cnnreg.service.http.endpoints import Call

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Only our own files run. With trusted types required, and none defined, no text can become markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


async def static_file(call: Call) -> Response:
    name = call.path.get("file", "index.html")
    if name not in _files():
        raise NotFoundError("the console has no such file")
    return Response(_files()[name], headers=_HEADERS, media_type=_TYPES[Path(name).suffix])


@cache
def _files() -> dict[str, bytes]:
    """All of them, so that a request's path never reaches the file system."""
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in paths}
