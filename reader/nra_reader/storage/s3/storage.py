"""Byte ranges from a bucket. Each file is signed once, and read as a plain URL until the store refuses that."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from yarl import URL

from nra_reader.errors import StorageError, UsageError
from nra_reader.extras import require
from nra_reader.storage.addresses import S3Address
from nra_reader.storage.base import ROOT, volume_folder
from nra_reader.storage.http import settings
from nra_reader.storage.http.client import Client, Response, exact_url
from nra_reader.storage.http.network import network
from nra_reader.storage.http.remote import RemoteStorage
from nra_reader.storage.retry import RetryPolicy, with_retries
from nra_reader.storage.s3 import connection
from nra_reader.storage.s3.errors import Refusal, S3Error

# A URL is signed anew once for the region, once for the credentials, and once since it may expire in the queue.
_MAX_RENEWALS = 3


class _Location(NamedTuple):
    url: URL
    signed: connection.SignedUrl


class S3Storage(RemoteStorage):
    """An archive in a bucket. A file whose ETag changes while it is read counts as replaced."""

    def __init__(self, address: S3Address) -> None:
        super().__init__(str(address), settings.timeout())
        if not address.key or address.key.endswith("/"):
            raise UsageError(f"{address} is no file. Name an archive in it, such as {address.child('NAME.nra')}.")
        require("botocore", str(address))
        self._client = Client(settings.timeout(), connection.CERTIFICATE_VARIABLE)
        self._root = address
        self._origin = f"s3://{address.bucket}"
        self._locations: dict[str, _Location] = {}
        self._etags: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A signed URL is a credential, so none goes into the pickle. The copy signs for itself.
        return {**self.__dict__, "_locations": {}, "_etags": dict(self._etags)}

    def head(self, size: int) -> tuple[bytes, int]:
        self.prepare([ROOT])
        return super().head(size)

    def prepare(self, names: Sequence[str]) -> None:
        """Sign a URL for each of these files that has none yet."""
        for name in set(names) - set(self._locations):
            policy = RetryPolicy(self._where(name), self._retries)
            self._locations[name] = with_retries(partial(self._sign, name), policy)

    def _pin(self, response: Response) -> str:
        """Return the root file's address and ETag, which together name this version of it."""
        return f"{self.address}\n{self._etags[ROOT]}"

    async def _ask(self, name: str, offset: int, size: int) -> Response:
        """Fetch a range through the file's signed URL. If a refusal may be the signature's fault, sign anew."""
        location = self._locations.get(name) or await self._fresh_location(name, None, None)
        for renewals in range(_MAX_RENEWALS + 1):
            response = await self._client.send(location.url, (offset, size), None, self._where(name))
            if response.file_size is not None:
                etag = response.headers.get("ETag", "")
                if response.status != 416 and self._etags.setdefault(name, etag) != etag:
                    raise self._replaced(name)
                return response
            refusal = Refusal.of_xml(response.status, response.headers, bytes(response.body))
            if not refusal.may_be_stale or renewals == _MAX_RENEWALS:
                break
            location = await self._fresh_location(name, location, refusal)
        raise self._refusal_error(name, refusal, location.signed.anonymous)

    async def _fresh_location(self, name: str, refused: _Location | None, refusal: Refusal | None) -> _Location:
        """Return a signed URL for a file other than the `refused` one, and sign one unless another request has.

        Signing may block, so it runs on a thread. Requests that need it at the same time share it.
        """

        def sign_anew() -> _Location:
            if refused and refusal:
                connection.renew(self._root, refusal, refused.signed.made_at)
            return self._sign(name)

        async def sign_and_remember() -> _Location:
            self._locations[name] = await asyncio.to_thread(sign_anew)
            return self._locations[name]

        location = self._locations.get(name)
        if location and location is not refused:
            return location
        return await network().once((id(self), name), sign_and_remember)

    def _sign(self, name: str) -> _Location:
        signed = connection.sign(self._object(name))
        return _Location(exact_url(signed.url), signed)

    def _object(self, name: str) -> S3Address:
        """Return the address of the root file or of a volume."""
        root = self._root
        return root if name == ROOT else root._replace(key=f"{volume_folder(root.key)}/{self._checked(name)}")

    def _refusal_error(self, name: str, refusal: Refusal, anonymous: bool) -> StorageError:
        """Return the error for a file that the store refuses. A missing file gets advice that fits an archive."""
        error = S3Error.of(self._object(name), "get_object", refusal, anonymous=anonymous)
        if refusal.status != 404 or refusal.code == "NoSuchBucket":
            return error
        if name == ROOT and not self._etags:
            advice = f"{error.advice} An encrypted archive is named NAME.enc.nra."
        else:
            advice = "If the archive was replaced, open it again. Keep the folder of volumes beside its root file."
        return StorageError(f"{self._where(name)}: {error.cause}. {advice}", cause=error.cause, advice=advice)
