"""The environment's settings for reaching servers: retries, time-outs, connections, proxies and certificates."""

import math
import os
import resource
import ssl
import sys
from contextlib import suppress
from functools import cache
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from nra_reader.errors import UsageError

_LEAST_CONNECTIONS = 192
_MOST_CONNECTIONS = 1024
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def retries() -> int:
    """Return how many times a failed request is tried again."""
    return int(_number(("NRA_RETRIES",), default=8, least=0))


def timeout(*fallbacks: str) -> float:
    """Return the seconds of silence after which a request has stalled: NRA_TIMEOUT, or a variable in `fallbacks`."""
    return _number(("NRA_TIMEOUT", *fallbacks), default=15, least=0.01)


def connections(servers: int = 1) -> tuple[int, int]:
    """Return the least and the most requests that one process allows in flight to each of this many servers.

    1 Gbit/s at 30 ms holds about 90 photos, and the rest of the least, 192, is slack. That takes at most a quarter of
    the limit on open files. The servers grow into half of the limit together. NRA_CONNECTIONS sets both numbers.
    """
    stated = int(_number(("NRA_CONNECTIONS",), default=0, least=1))
    if stated:
        return stated, stated
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if open_files <= 0:
        open_files = sys.maxsize
    least = min(_LEAST_CONNECTIONS, open_files // 4)
    return least, max(min(_MOST_CONNECTIONS, open_files // 2 // servers), least)


def _number(names: tuple[str, ...], *, default: float, least: float) -> float:
    """Return the number in the first of these variables that is set, or `default`. Raise if it is below `least`."""
    for name in names:
        text = os.environ.get(name, "").strip()
        if text:
            with suppress(ValueError):
                if least <= float(text) < math.inf:
                    return float(text)
            raise UsageError(f"{name} is {text!r}. Set it to a number of at least {least}, or unset it.")
    return default


def proxy_for(url: URL) -> URL | None:
    """Return the proxy that the environment names for a URL, or None. Raise UsageError if it is no HTTP proxy.

    aiohttp can look the proxy up itself, but does so on a thread for every request.
    """
    proxies = getproxies()
    scheme = url.scheme if url.scheme in proxies else "all"
    if scheme not in proxies or proxy_bypass(f"{url.raw_host}:{url.port}"):
        return None
    address = proxies[scheme]
    if "://" not in address:
        address = f"http://{address}"
    with suppress(ValueError):
        proxy = URL(address)
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise UsageError(
        f"{scheme.upper()}_PROXY does not name an HTTP proxy. Write it as http://HOST:PORT (SOCKS is not supported), "
        f"or add {url.host} to NO_PROXY."
    )


def trusted_certificates(*more_variables: str) -> ssl.SSLContext:
    """Return a TLS context that trusts the certificates which the environment names, or else the system's.

    `more_variables` are read as well as the usual ones, such as SSL_CERT_FILE.
    """
    variable_by_path = {}
    for variable in (*_CERTIFICATE_VARIABLES, *more_variables):
        path = os.environ.get(variable)
        if path:
            variable_by_path[os.path.expanduser(path)] = variable
    return _context(tuple(variable_by_path.items()))


@cache
def _context(paths_and_variables: tuple[tuple[str, str], ...]) -> ssl.SSLContext:
    """Return a TLS context that trusts these files and folders, or the system's certificates if none is given.

    Each path comes with the variable that named it, for the error message.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for path, variable in paths_and_variables:
        try:
            if variable == "SSL_CERT_DIR" or os.path.isdir(path):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(cafile=path)
        except OSError as error:
            raise UsageError(
                f"{variable} names {path}, which gives no certificates ({error.strerror}). Name a PEM file."
            ) from None
    if not paths_and_variables:
        context.load_default_certs()
        if not context.get_ca_certs():
            # Some builds of Python, such as python.org's for macOS, do not see the system's store.
            import certifi

            context.load_verify_locations(certifi.where())
    return context
