"""The viewer's server, and what keeps its decrypted samples from anyone but the user who started it.

Other machines cannot reach loopback. Other users and other sites lack the token. A site whose name has been pointed at
loopback sends that name as `Host`, and is refused. The page may load nothing but its own files, and may not be cached.
"""

import asyncio
import hmac
import re
import secrets
import socket
import threading
from collections.abc import Sequence
from typing import Self

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from nra_reader.errors import BadValue, NraError, UsageError
from nra_reader.reading.archive import Archive
from nra_writer.viewer.routes import ViewerRoutes

_LOOPBACK = "127.0.0.1"
# Any port is allowed, since a tunnel from another machine may use one of its own.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "media-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Viewer:
    """Serves an archive's page at `url`, on a thread, while its `with` block lasts."""

    def __init__(self, archive: Archive, name: str, *, port: int = 0, keys: Sequence[str] | None = None) -> None:
        """The port 0 is any free one. With `keys`, the page starts with just those samples."""
        self._routes = ViewerRoutes(archive, name, keys)
        self._port = port
        self._token = secrets.token_urlsafe(24)
        self._ticket: str | None = None

    def __enter__(self) -> Self:
        try:
            listener = socket.create_server((_LOOPBACK, self._port))
        except OSError as error:
            raise UsageError(f"Port {self._port} cannot be used: {error.strerror}. Choose another --port.") from None
        self._origin = f"http://{_LOOPBACK}:{listener.getsockname()[1]}"
        self.url = f"{self._origin}/{self._token}/"
        application = web.Application(middlewares=[self._guarded])
        application.add_routes(self._routes.under(f"/{self._token}/"))
        application.on_response_prepare.append(_add_headers)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="viewer", daemon=True)
        self._thread.start()
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
        asyncio.run_coroutine_threadsafe(self._start(listener), self._loop).result()
        return self

    def __exit__(self, *error: object) -> None:
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def one_time_url(self) -> str:
        """Return an address that leads to the page once. Other users can read the arguments that start a browser."""
        self._ticket = secrets.token_urlsafe(24)
        return f"{self._origin}/{self._ticket}"

    def unsaved_files(self) -> list[str]:
        """Return the names of the files whose corrections have changed since the page last saved them."""
        return self._routes.corrections.unsaved_files()

    async def _start(self, listener: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuse a request for another host or without the token. Answer an expected failure with its message."""
        if not _OWN_HOST.fullmatch(request.headers.get("Host", "")):
            raise web.HTTPForbidden(text=f"This page answers only at {_LOOPBACK} and localhost.")
        secret, slash, _ = request.path.removeprefix("/").partition("/")
        if self._ticket and _is_same(secret, self._ticket):
            self._ticket = None
            raise web.HTTPFound(f"/{self._token}/")
        if not _is_same(secret, self._token):
            raise web.HTTPForbidden(text="Open the whole address that `nra-pipeline view` printed.")
        if not slash:
            raise web.HTTPFound(f"/{self._token}/")
        try:
            return await handler(request)
        except (NraError, BadValue, msgspec.DecodeError) as error:
            status = 400 if isinstance(error, UsageError | msgspec.DecodeError) else 502
            return web.Response(status=status, text=str(error).encode(errors="backslashreplace").decode())


def _is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
