"""The process's one event loop and pool of connections, on a thread of their own.

Callers block on a future, so it does not matter whether their own thread runs a loop, as a notebook's does.
"""

import asyncio
import atexit
import ctypes
import os
import selectors
import ssl
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from nra_reader.limits import MiB
from nra_reader.storage.cancelling import this_threads_canceller
from nra_reader.storage.http import settings
from nra_reader.storage.http.connections import DNS_SECONDS, IDLE_SECONDS, MAX_HEADER_BYTES, Pool
from nra_reader.storage.http.limiter import RequestLimiter

T = TypeVar("T")
Item = TypeVar("Item")


class _Selector(selectors.DefaultSelector):
    """Holds `busy` except while it waits for sockets."""

    def __init__(self) -> None:
        super().__init__()
        self.busy = threading.Lock()
        self.busy.acquire()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self.busy.release()
        try:
            return super().select(timeout)
        finally:
            self.busy.acquire()


class Network:
    def __init__(self) -> None:
        # One set for each server, so that one which is down does not hold up the others. The limit is in the key
        # because a notebook may change it between reads.
        self._limiters: dict[tuple[str, int], RequestLimiter] = {}
        # For each origin that asked for a pause, the loop's time at which the pause ends.
        self.paused: dict[str, float] = {}
        # Work that several requests wait for. It is kept here, and not with a storage, so that it ends at a fork.
        self._shared: dict[object, asyncio.Task[Any]] = {}
        self._pools: dict[tuple[str, ssl.SSLContext | None], Pool] = {}
        self.selector = _Selector()
        self.loop = asyncio.SelectorEventLoop(self.selector)
        threading.Thread(target=self.loop.run_forever, name="nra-network", daemon=True).start()
        self.session = self.run(_open_session())

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        with this_threads_canceller().covering(future):
            return future.result()

    def map(self, origin: str, work: Callable[[Item], Awaitable[T]], items: Sequence[Item]) -> list[T]:
        """Runs `work` on the items side by side."""
        limit = settings.connections()
        workers = self._limiters.get((origin, limit)) or self._limiters.setdefault(
            (origin, limit), RequestLimiter(limit)
        )
        return self.run(workers.map(work, items))

    def pool(self, origin: str, url: URL, context: ssl.SSLContext | None) -> Pool:
        return self._pools.get((origin, context)) or self._pools.setdefault((origin, context), Pool(url, context))

    async def once(self, key: object, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """The result of `start()`, which runs once for all who ask with this key while it is under way."""

        def finish(task: asyncio.Task[T]) -> None:
            del self._shared[key]
            if not task.cancelled():
                task.exception()  # Or asyncio logs it when all who waited have left.

        if key not in self._shared:
            self._shared[key] = self.loop.create_task(start())
            self._shared[key].add_done_callback(finish)
        result: T = await asyncio.shield(self._shared[key])
        return result

    async def hang_up(self) -> None:
        if len(asyncio.all_tasks()) == 1:
            self._close_pools()
            idle, self.session = self.session, await _open_session()
            await idle.close()

    async def shut_down(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        self._close_pools()
        await self.session.close()

    def _close_pools(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()


async def _open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # RequestLimiter is the limit: unlike the connector's, its queue does not count towards a request's time-out.
        connector=aiohttp.TCPConnector(limit=0, ttl_dns_cache=DNS_SECONDS, keepalive_timeout=IDLE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        read_bufsize=1 * MiB,
        max_field_size=MAX_HEADER_BYTES,
    )


_current: Network | None = None
_starting = threading.Lock()
_held_for_fork = threading.local()


def network() -> Network:
    global _current
    if _current is None:
        with _starting:
            _current = _current or Network()
    return _current


def drop_idle_connections() -> None:
    """Does nothing while anything is in flight. It does not wait, since a finalizer may call it on any thread."""
    if (shared := _current) is not None:
        shared.loop.call_soon_threadsafe(lambda: shared.loop.create_task(shared.hang_up()))


def _before_fork() -> None:
    # A fork in the middle of a TLS call would leave OpenSSL's locks held for ever in the child.
    busy = _current and _current.selector.busy
    _held_for_fork.lock = busy if busy and busy.acquire(timeout=2) else None


def _after_fork_in_parent() -> None:
    if lock := getattr(_held_for_fork, "lock", None):
        lock.release()


def _after_fork_in_child() -> None:
    global _current, _starting
    if _current is not None:
        # The sockets and the poller are still the parent's. Finalizing them here, even at exit, would break its reads.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_current))
    _current, _starting = None, threading.Lock()


def _at_exit() -> None:
    if _current is not None:
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(_current.shut_down(), _current.loop).result(timeout=1)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
atexit.register(_at_exit)
