"""Keep web pages from driving a service that has no keys.

A page can send a request to any address, and by DNS rebinding read the reply. It cannot hide its `Origin` from the
first, nor its own name in `Host` from the second.
"""

import functools
import ipaddress
import re

from tensord.spec.errors import ForbiddenError, show
from tensord_service.settings import Settings

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^\[\]:/@\s]+))(?::[0-9]*)?")


class Origins:
    def __init__(self, settings: Settings) -> None:
        names = ("localhost", settings.host, *settings.allowed_hosts.split(","))
        self._names, self._is_open = {name.strip().lower() for name in names}, settings.open_to_anyone
        self._is_ours = functools.lru_cache(maxsize=64)(self._judge)

    def require_trusted(self, host: str, origin: str | None) -> None:
        if host and not self._is_ours(host):
            raise ForbiddenError(f"the Host {show(host)} is foreign; use keys, or name it in --allowed-hosts")
        if origin is not None and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
            raise ForbiddenError(f"the Origin {show(origin)} is foreign, and this service has no keys")

    def _judge(self, host: str) -> bool:
        if not (match := _HOST.fullmatch(host.lower())):
            return False
        name = match[1] or match[2]
        try:
            return name in self._names or ipaddress.ip_address(name).is_loopback or self._is_open
        except ValueError:
            return False
