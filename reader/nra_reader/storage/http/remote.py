"""What reading from a plain server, a bucket and the Hub have in common."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from nra_reader.errors import DamagedArchiveError, StorageError
from nra_reader.storage.base import ROOT, Range, volume_folder
from nra_reader.storage.http import settings
from nra_reader.storage.http.client import Client, Response
from nra_reader.storage.http.merging import cut_apart, plan_requests
from nra_reader.storage.http.network import Network, drop_idle_connections, network
from nra_reader.storage.pacing import Pace
from nra_reader.storage.retry import RetryableError, RetryPolicy, with_async_retries


class RemoteStorage(ABC):
    """The base of each Storage that reads over HTTP. It merges ranges, retries, and notices a replaced file.

    It holds plain values only, so that it pickles and forks. Those values change on the network's thread alone.
    """

    remote = True
    _origin: str

    def __init__(self, address: str, timeout: float) -> None:
        self.address = address
        # The cache key of this version of the archive. It is empty until `head` has been read.
        self.version = ""
        self._client = Client(timeout)
        self._retries = settings.retries()
        self._sizes: dict[str, int] = {}

    @abstractmethod
    async def _ask(self, name: str, offset: int, size: int) -> Response:
        """Try once to fetch a range of a file. Return an answer that has a `file_size`, or raise."""

    @abstractmethod
    def _pin(self, response: Response) -> str:
        """Remember which version of the root file gave this first answer, and return text that identifies it."""

    def head(self, size: int) -> tuple[bytes, int]:
        """Return the start of the root file and its length. The first call pins the version, and sets `version`."""
        response = self._network().run(self._fetch(ROOT, 0, size))
        if not self.version:
            version_facts = f"{self._pin(response)}\n{response.file_size}\n".encode(errors="replace")
            self.version = hashlib.sha256(version_facts + response.body).hexdigest()[:32]
        return bytes(response.body), self._sizes[ROOT]

    def read(self, ranges: Sequence[Range]) -> Sequence[bytes | memoryview]:
        """Return the bytes of each range. Neighbours are merged into one request, and the requests run concurrently."""
        if not ranges:
            return []
        requests = plan_requests(ranges)
        shared = self._network()
        limiter = shared.limiter(self._origin)
        return cut_apart(ranges, requests, shared.run(limiter.map(partial(self._read, limiter.pace), requests)))

    def size(self, name: str) -> int:
        """Return a file's length, which the first answer about that file has told."""
        if name not in self._sizes:
            # This is a GET of one byte, and no HEAD, since a signed URL is good for one method only.
            self._network().run(self._fetch(name, 0, 1))
        return self._sizes[name]

    def prepare(self, names: Sequence[str]) -> None:  # noqa: B027
        """Do nothing. A subclass whose files must be looked up or signed first does that here."""

    def forget(self, ranges: Sequence[Range]) -> bool:
        """Return True: nothing is cached here, but a server may send other bytes on a second try."""
        return True

    def close(self) -> None:
        drop_idle_connections()

    def _network(self) -> Network:
        """Return the process's Network. A subclass can do work here that would block the network's thread."""
        return network()

    async def _read(self, pace: Pace, request: Range) -> bytes | memoryview:
        """Return exactly the bytes of one range. Raise DamagedArchiveError if the file ends before the range does."""
        name, offset, size = request
        body = (await self._fetch(name, offset, size, pace)).body
        if len(body) != size:
            raise DamagedArchiveError(
                f"{self._where(name)} is cut short: it ends before byte {offset + size:,}. Upload it again."
            )
        return body

    async def _fetch(self, name: str, offset: int, size: int, pace: Pace | None = None) -> Response:
        """Fetch a range, with retries, and remember its file's size. Raise if that size shows a replaced file.

        `pace` hears how each try went.
        """

        async def attempt() -> Response:
            started = time.monotonic()
            try:
                response = await self._ask(name, offset, size)
            except RetryableError:
                if pace:
                    pace.back_off()
                raise
            if pace:
                pace.record(time.monotonic() - started)
            return response

        policy = RetryPolicy(self._where(name), self._retries, contacted=bool(self._sizes))
        response = await with_async_retries(attempt, policy)
        assert response.file_size is not None
        if response.status == 416 and offset > 0:
            # A refused range may not state the size, and shows only that the file ends at or before `offset`.
            was_replaced = self._sizes.get(name, offset) > offset
        else:
            was_replaced = self._sizes.setdefault(name, response.file_size) != response.file_size
        if was_replaced:
            raise self._replaced(name)
        return response

    def _replaced(self, name: str) -> StorageError:
        return StorageError(
            f"{self._where(name)} was replaced on the server while it was being read. "
            "The old version is not kept there, so open it again to read the new one."
        )

    def _where(self, name: str) -> str:
        """Return the address of the root file or of a volume, for messages."""
        return self.address if name == ROOT else f"{volume_folder(self.address)}/{name}"

    def _checked(self, name: str) -> str:
        """Return a volume's name, or raise if it would lead outside the folder of volumes.

        The name comes from the archive, and must not lead a request, with its credentials, elsewhere.
        """
        if name in (".", "..") or "/" in name or "\\" in name:
            raise DamagedArchiveError(f"{self.address} names a volume outside its folder: {name!r}. Build it again.")
        return name
