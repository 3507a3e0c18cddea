"""Keeps other sites' pages from using this server through a visitor's browser."""

import ipaddress
import re
from collections.abc import Mapping
from functools import lru_cache

from cnnreg.addresses import Address
from cnnreg.service.http.errors import ForbiddenError
from cnnreg.service.rpc.settings import HttpSettings

# Nobody can register these in public DNS.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".svc")


class SiteGuard:
    """Checks `Origin`, against requests from another site, and `Host`, against DNS rebinding.

    In rebinding, a site points its own name at this server, so that its requests are of the same origin.
    """

    def __init__(self, settings: HttpSettings, *, has_credentials: bool) -> None:
        self._settings, self._has_credentials = settings, has_credentials
        self._is_ours = lru_cache(256)(self._names_this_server)

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        host = headers.get(b"host", b"localhost")
        if not self._is_ours(host):
            name = _name(host)[:200]
            raise ForbiddenError(f"this server doesn't answer to {name!r}; to let it, pass --allow-host")
        if origin := headers.get(b"origin"):
            site = origin.decode("latin-1")
            if origin.partition(b"://")[2] != host and not {site, "*"} & set(self._settings.origins):
                raise ForbiddenError(f"pages of {site[:200]!r} can't call; to let them, pass --allow-origin")
        elif headers.get(b"sec-fetch-site") in (b"cross-site", b"same-site") and (
            headers.get(b"sec-fetch-dest") != b"document"  # a link that the visitor followed
        ):
            raise ForbiddenError("another site's page can't embed this server's answers")

    def _names_this_server(self, host: bytes) -> bool:
        name, address = _name(host), self._settings.address
        if {name, "*"} & {address.host.lower(), *self._settings.hosts}:
            return True
        if address.is_loopback:
            return Address(name, 0).is_loopback or name.endswith(".localhost")
        return self._has_credentials or "." not in name or name.endswith(_PRIVATE_SUFFIXES) or _is_ip(name)


def _name(host: bytes) -> str:
    return re.sub(r":\d*$", "", host.decode("latin-1")).strip("[]").lower()


def _is_ip(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
