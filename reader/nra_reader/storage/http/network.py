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
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from nra_reader.limits import MiB
from nra_reader.storage.cancelling import this_threads_canceller
from nra_reader.storage.http import settings
from nra_reader.storage.http.connections import DNS_SECONDS, IDLE_SECONDS, MAX_HEADER_BYTES, Pool
from nra_reader.storage.http.limiter import RequestLimiter
from nra_reader.storage.pacing import Pace

T = TypeVar("T")


class _Selector(selectors.DefaultSelector):
    """A selector that holds the lock `busy` except while it waits for sockets. A fork takes that lock first."""

    def __init__(self) -> None:
        super().__init__()
        self.busy = threading.Lock()
        self.busy.acquire()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        """Wait for sockets, with `busy` released meanwhile."""
        self.busy.release()
        try:
            return super().select(timeout)
        finally:
            self.busy.acquire()


class Network:
    """The event loop's thread, with the connections, the limits and the pauses that all storages share."""

    def __init__(self) -> None:
        # Each server has its own limiter, so that a server which is down does not hold up the others. The limits are
        # in the key because a notebook may change them between reads.
        self._limiters: dict[tuple[str, int, int], RequestLimiter] = {}
        # For each origin that asked for a pause, the loop's time at which the pause ends.
        self.paused: dict[str, float] = {}
        # The tasks of `once` are kept here, and not with a storage, so that a forked child does not wait for them.
        self._shared_tasks: dict[object, asyncio.Task[Any]] = {}
        self._pools: dict[tuple[str, ssl.SSLContext | None], Pool] = {}
        self.selector = _Selector()
        self.loop = asyncio.SelectorEventLoop(self.selector)
        threading.Thread(target=self.loop.run_forever, name="nra-network", daemon=True).start()
        self.session = self.run(_open_session())

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the network's thread, and block until it gives its result or is cancelled."""
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        with this_threads_canceller().covering(future):
            return future.result()

    def limiter(self, origin: str) -> RequestLimiter:
        """Return the limiter of a server, which is made on first use."""
        least, most = settings.connections()
        key = origin, least, most
        if key not in self._limiters:
            # Threads may race here, and `setdefault` gives all of them the same limiter.
            self._limiters.setdefault(key, RequestLimiter(Pace(least, most)))
            limiters = list(self._limiters.items())
            _, share = settings.connections(servers=len(limiters))
            for (_, _, its_most), limiter in limiters:
                limiter.pace.most = min(its_most, share)
        return self._limiters[key]

    def pool(self, origin: str, url: URL, context: ssl.SSLContext | None) -> Pool:
        """Return the pool of our own connections to a server, which is made on first use."""
        if (origin, context) not in self._pools:
            self._pools[origin, context] = Pool(url, context)
        return self._pools[origin, context]

    async def once(self, key: object, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Return the result of `start()`, which runs once for all callers that give this key while it is under way.

        A caller that is cancelled does not cancel the work for the others.
        """

        def finish(task: asyncio.Task[T]) -> None:
            del self._shared_tasks[key]
            if not task.cancelled():
                # asyncio logs an exception that nobody has fetched, as happens when every caller has left.
                task.exception()

        if key not in self._shared_tasks:
            self._shared_tasks[key] = self.loop.create_task(start())
            self._shared_tasks[key].add_done_callback(finish)
        result: T = await asyncio.shield(self._shared_tasks[key])
        return result

    async def hang_up(self) -> None:
        """Close all idle connections, ours and aiohttp's, unless any other task is running on the loop."""
        if len(asyncio.all_tasks()) == 1:
            self._close_pools()
            idle_session = self.session
            self.session = await _open_session()
            await idle_session.close()

    async def shut_down(self) -> None:
        """Cancel every other task and close all connections, as the process exits."""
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
    """Return an aiohttp session that keeps no cookies, decompresses nothing, and does not limit its connections."""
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
    """Return this process's Network, which is started on first use."""
    global _current
    if _current is None:
        with _starting:
            if _current is None:
                _current = Network()
    return _current


def drop_idle_connections() -> None:
    """Ask the network's thread to close its idle connections. Nothing is closed while any request is in flight.

    This does not wait, since a finalizer may call it on any thread.
    """
    shared = _current
    if shared is not None:
        shared.loop.call_soon_threadsafe(lambda: shared.loop.create_task(shared.hang_up()))


def _before_fork() -> None:
    """Wait up to two seconds until the network's thread is only waiting for sockets, and keep it there for the fork.

    A fork in the middle of a TLS call would leave OpenSSL's locks held for ever in the child.
    """
    _held_for_fork.lock = None
    if _current is not None and _current.selector.busy.acquire(timeout=2):
        _held_for_fork.lock = _current.selector.busy


def _after_fork_in_parent() -> None:
    """Let the network's thread go on, if `_before_fork` stopped it."""
    lock = getattr(_held_for_fork, "lock", None)
    if lock is not None:
        lock.release()


def _after_fork_in_child() -> None:
    """Make a forked child start a Network of its own, and leak the parent's so that it is never finalized."""
    global _current, _starting
    if _current is not None:
        # The sockets and the poller are still the parent's. Finalizing them here, even at exit, would break its reads.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(_current))
    _current = None
    _starting = threading.Lock()


def _at_exit() -> None:
    """Shut the Network down, if one was started, and wait at most a second for that."""
    if _current is not None:
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(_current.shut_down(), _current.loop).result(timeout=1)


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
atexit.register(_at_exit)
