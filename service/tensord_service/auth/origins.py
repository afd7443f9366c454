"""Keep web pages from using a service that has no keys.

A page can send a request to any address, but the browser then names the page in `Origin`. By DNS rebinding a page can
also read the reply, but the browser then names the page's host in `Host`.
"""

import functools
import ipaddress
import re
from collections.abc import Iterable

from tensord.spec.errors import ForbiddenError, show

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\[\]:/@\s]+))(?::[0-9]*)?")


class OriginCheck:
    """Trusts localhost, the given host names and loopback addresses, and with `any_address` every IP address."""

    def __init__(self, hosts: Iterable[str], *, any_address: bool) -> None:
        self._names, self._any_address = {name.strip().lower() for name in ("localhost", *hosts)}, any_address
        self._is_trusted = functools.lru_cache(maxsize=64)(self._check_host)

    def require_trusted(self, host: str, origin: str | None) -> None:
        """Raise `ForbiddenError` unless the Host header is trusted, and any Origin header names that same host."""
        if host and not self._is_trusted(host):
            raise ForbiddenError(f"the Host {show(host)} is foreign; use keys, or name it in --allowed-hosts")
        if origin is not None and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
            raise ForbiddenError(f"the Origin {show(origin)} is foreign, and this service has no keys")

    def _check_host(self, host: str) -> bool:
        if not (match := _HOST.fullmatch(host.lower())):
            return False
        name = match[1] or match[2]
        try:
            return name in self._names or ipaddress.ip_address(name).is_loopback or self._any_address
        except ValueError:
            return False
