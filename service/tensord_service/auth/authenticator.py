"""Find the tenant that sent a request."""

from collections.abc import Container, Mapping
from pathlib import Path

from tensord.spec.errors import UnauthorizedError
from tensord_service.auth.keys import Keyring
from tensord_service.auth.origins import OriginCheck

DEFAULT_TENANT = "default"


class Authenticator:
    """Checks a request's API key. Without a keys file it checks the origin instead, and there is only one tenant.

    Every path needs a key unless it is listed, so a new route is protected by default. The `probes` skip both checks,
    and the `public_paths` need no key.
    """

    def __init__(
        self, keys_file: Path | None, origins: OriginCheck, probes: Container[str], public_paths: Container[str]
    ) -> None:
        self._keyring = Keyring(keys_file.expanduser()) if keys_file else None
        self._origins, self._probes, self._public_paths = origins, probes, public_paths

    def authenticate(self, path: str, headers: Mapping[bytes, str]) -> str | None:
        """Return the request's tenant, or None if its path needs none. Raise an error if it is not allowed."""
        if path in self._probes:
            return None
        if self._keyring is None:
            self._origins.require_trusted(headers.get(b"host", ""), headers.get(b"origin"))
        if path in self._public_paths:
            return None
        if self._keyring is None:
            return DEFAULT_TENANT

        scheme, _, token = headers.get(b"authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthorizedError("this service needs a key; send Authorization: Bearer KEY, or set TENSORD_API_KEY")
        if (key := self._keyring.find(token.strip())) is None:
            raise UnauthorizedError("the key is unknown, or has been revoked")
        return key.tenant
