"""Choose the forward proxy for a service's URL, from the usual environment variables or the system's settings."""

import contextlib
import ipaddress
import urllib.request

import httpx

from tensord.spec.errors import InvalidArgumentError

_SCHEMES = ("http", "https", "socks5", "socks5h")


def proxy_for(url: httpx.URL) -> httpx.Proxy | None:
    """Return the proxy to use for a URL, or None for a direct connection.

    Only the variable that applies to this URL is validated, so a mistake in another one does no harm.
    """
    settings = urllib.request.getproxies()
    variable = url.scheme if settings.get(url.scheme) else "all"
    address = settings.get(variable)
    if not address or _is_exempt(url, settings.get("no", "")):
        return None

    scheme, _, rest = address.partition("://") if "://" in address else ("http", "", address)
    scheme = scheme.lower()
    # A proxy on another machine would take a loopback address to mean itself, so skip it. An HTTP proxy that is set for
    # this specific scheme is still used, since that is how a debugging proxy is set up.
    if _is_this_machine(url.host) and (variable == "all" or scheme.startswith("socks")):
        return None

    scheme = "socks5" if scheme == "socks" else scheme  # GNOME's settings write socks://.
    with contextlib.suppress(httpx.InvalidURL):
        parsed = httpx.URL(f"{scheme}://{rest}")
        if scheme in _SCHEMES and parsed.host and (parsed.port or 0) <= 65535:
            return httpx.Proxy(parsed)
    # The value is not quoted, because it may hold a password.
    raise InvalidArgumentError(
        f"{variable.upper()}_PROXY is not the URL of an HTTP, HTTPS or SOCKS5 proxy, such as http://proxy:3128; "
        f"correct it, or add {url.host} to NO_PROXY"
    )


def describe(proxy: httpx.Proxy) -> str:
    """Name a proxy for a message, without its credentials."""
    return f"the proxy {proxy.url.scheme}://{proxy.url.netloc.decode()}"


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".removesuffix(".").endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _is_exempt(url: httpx.URL, no_proxy: str) -> bool:
    """Return whether NO_PROXY or the system's settings exclude this URL from proxying."""
    entries = no_proxy.lower().replace(",", " ").split()
    return any(_matches(url, entry) for entry in entries) or bool(urllib.request.proxy_bypass(url.host))


def _matches(url: httpx.URL, entry: str) -> bool:
    """Return whether one entry of NO_PROXY covers a URL.

    An entry is `*`, a network, or a host with an optional scheme and port. A domain includes its subdomains.
    """
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(url.host) in ipaddress.ip_network(entry, strict=False)

    scheme, _, authority = entry.rpartition("://")
    if scheme not in ("", "all", url.scheme):
        return False
    host = f"[{url.host}]" if ":" in url.host else url.host
    port = url.port or (443 if url.scheme == "https" else 80)
    domain = authority.rstrip("/").removesuffix(f":{port}").lstrip("*.")
    return authority == "*" or f".{host}".endswith(f".{domain}")
