"""Byte ranges from a repo on the Hugging Face Hub, at one commit.

The Hub limits look-ups to a few thousand in five minutes. So each file is looked up once, and its ranges
come from the signed URL that the look-up gives, until that expires.
"""

import asyncio
import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from yarl import URL

from nra_reader.errors import StorageError, UsageError
from nra_reader.storage.addresses import HubAddress, public_address
from nra_reader.storage.base import ROOT, volume_folder
from nra_reader.storage.http import settings
from nra_reader.storage.http.client import MAX_REDIRECTS, REDIRECTS, Response, exact_url, origin_of, redirected
from nra_reader.storage.http.network import Network, network
from nra_reader.storage.http.remote import RemoteStorage
from nra_reader.storage.hub import environment
from nra_reader.storage.hub.errors import hub_error
from nra_reader.storage.hub.url_cache import url_cache
from nra_reader.storage.retry import RetryPolicy, jitter, with_async_retries

# Every rank's URLs expire at about the same moment, so the ranks spread their look-ups over this many seconds.
RENEWAL_JITTER = 0.5
_MAX_RENEWALS = 3
# How long a token is used before it is looked for again: a login may be renewed during a long run.
_TOKEN_SECONDS = 60


class _Location(NamedTuple):
    """Where a file can be downloaded, the Hub's hash of it ("" if none is given), and when it was looked up."""

    url: URL
    content_hash: str
    found_at: float


class HubStorage(RemoteStorage):
    """An archive in a Hub repo. The first look-up fixes the commit, and every file is then read at that commit."""

    def __init__(self, address: HubAddress, token: str | None) -> None:
        super().__init__(str(address), settings.timeout("HF_HUB_DOWNLOAD_TIMEOUT"))
        if not address.path:
            raise UsageError(f"{address} is a whole repo. Name an archive in it, such as {address}/NAME.nra.")
        if environment.is_offline():
            raise StorageError(f"{address}: HF_HUB_OFFLINE forbids reaching the Hub. Unset it, or open a local file.")
        try:
            self._endpoint = exact_url(environment.endpoint())
        except ValueError:
            shown = public_address(environment.endpoint())
            raise UsageError(f"HF_ENDPOINT is {shown!r}. Set it to a URL such as https://huggingface.co.") from None
        self._hub = address
        self._origin = origin_of(self._endpoint)
        self.commit: str | None = None
        self._given_token = token
        self._token: str | None = None
        self._token_expiry = 0.0
        self._locations: dict[str, _Location] = {}
        self._url_cache = url_cache()
        # All open archives share one cache of URLs. This prefix marks the entries of this storage and its copies.
        self._url_prefix = os.urandom(8).hex()

    def __getstate__(self) -> dict[str, Any]:
        # A token from the environment stays out of the pickle: the copy finds it for itself.
        return {**self.__dict__, "_token": None, "_token_expiry": 0.0, "_locations": dict(self._locations)}

    def prepare(self, names: Sequence[str]) -> None:
        """Look up each file's download URL now, so that copies in other processes need not."""

        async def look_up(name: str) -> None:
            policy = RetryPolicy(self._where(name), self._retries, contacted=True)
            await with_async_retries(lambda: self._locate(name), policy)

        shared = self._network()
        shared.run(shared.limiter(self._origin).map(look_up, names))

    def _network(self) -> Network:
        """Return the process's Network, after finding the token again if the last one is over a minute old.

        That happens here, on the caller's thread, since finding a token may block.
        """
        if time.monotonic() >= self._token_expiry:
            self._token = environment.find_token(self._given_token)
            self._token_expiry = time.monotonic() + _TOKEN_SECONDS
        return network()

    def _pin(self, response: Response) -> str:
        """Return the root file's content hash, or its address and commit if the Hub gave no hash."""
        return self._locations[ROOT].content_hash or f"{self.address}\n{self.commit}"

    async def _ask(self, name: str, offset: int, size: int) -> Response:
        """Fetch a range from the file's download URL. A URL that is refused may have expired, and is looked up anew."""
        where = self._where(name)
        location = None
        for _ in range(_MAX_RENEWALS + 1):
            location = await self._locate(name, refused=location)
            url = location.url
            for _ in range(MAX_REDIRECTS):
                response = await self._send(url, (offset, size), where)
                if response.status not in REDIRECTS:
                    break
                url = redirected(url, response.headers, where)
            if response.file_size is not None:
                return response
        raise StorageError(
            f"{where}: {url.host} answers {response.status} even to a fresh download URL. "
            "Check that no proxy or firewall blocks that host."
        )

    async def _locate(self, name: str, refused: _Location | None = None) -> _Location:
        """Return a file's location, and look it up if none is known or the known one is `refused`.

        Requests that need the same look-up at the same time share it.
        """
        location = self._locations.get(name)
        if location is not None and location is not refused:
            return location
        return await network().once((id(self), name), lambda: self._renew(name, refused))

    async def _renew(self, name: str, refused: _Location | None) -> _Location:
        """Get and remember a location other than `refused`: from another process if one has it, or else from the Hub.

        The file's entry in the shared cache is locked meanwhile, so that only one process asks the Hub.
        """
        if refused:
            await asyncio.sleep(jitter(0, RENEWAL_JITTER))
        async with self._url_cache.locked(self._url_prefix + name):
            location = self._shared_location(name)
            if location is None or (refused and location.found_at == refused.found_at):
                location = await self._resolve(name)
                entry = [self.commit, str(location.url), location.content_hash, location.found_at]
                self._url_cache.write(self._url_prefix + name, json.dumps(entry).encode())
        self._locations[name] = location
        return location

    def _shared_location(self, name: str) -> _Location | None:
        """Return the location that the shared cache holds for a file at our commit, or None."""
        with suppress(ValueError):
            commit, url, content_hash, found_at = json.loads(self._url_cache.read(self._url_prefix + name))
            if commit == self.commit:
                return _Location(URL(url, encoded=True), content_hash, found_at)
        return None

    async def _resolve(self, name: str) -> _Location:
        """Ask the Hub where a file can be downloaded. The first answer fixes `commit`, and later ones must match it.

        The request is a HEAD with no Range header, since a URL that was signed for one range serves no other.
        """
        where = self._where(name)
        url = self._resolve_url(name)
        commit = None
        for _ in range(MAX_REDIRECTS):
            response = await self._send(url, None, where)
            commit = commit or response.headers.get("X-Repo-Commit")
            if response.status == 200:
                break
            if response.status not in REDIRECTS:
                raise StorageError(f"{where}: {self._explain(name, response)}")
            # A redirect that names no commit is a renamed repo, or a mirror passing the request on.
            url = redirected(url, response.headers, where)
            if commit and ("X-Linked-Etag" in response.headers or origin_of(url) != self._origin):
                break
        if not commit or not re.fullmatch(r"[0-9a-f]{40,64}", commit):
            raise StorageError(f"{where}: {self._endpoint.host} names no commit, as the Hub would. Check HF_ENDPOINT.")
        self.commit = self.commit or commit
        if commit != self.commit:
            raise self._replaced(name)
        if response.status == 200:
            # A small file comes from the Hub itself, and must be asked for by its commit.
            url = self._resolve_url(name)
        return _Location(url, response.headers.get("X-Linked-Etag", ""), time.time())

    async def _send(self, url: URL, span: tuple[int, int] | None, where: str) -> Response:
        """Send one request. The token goes along only to the Hub itself, and never to a download host."""
        authorization = f"Bearer {self._token}" if self._token and origin_of(url) == self._origin else None
        return await self._client.send(url, span, authorization, where)

    def _resolve_url(self, name: str) -> URL:
        """Return the Hub's own URL for a file: at our commit once that is known, and until then at the revision."""
        path = self._hub.path if name == ROOT else f"{volume_folder(self._hub.path)}/{self._checked(name)}"
        file = self._hub._replace(revision=self.commit or self._hub.revision, path=path)
        return exact_url(environment.url_of(file, str(self._endpoint)))

    def _explain(self, name: str, response: Response) -> str:
        """Return why the Hub refused to look up a file, and what the user should do."""
        hub = self._hub._replace(revision=self.commit or self._hub.revision)
        kind, cause = hub_error(hub, response.status, response.headers)
        token_advice = "Set HF_TOKEN to a token that may read it, or run `hf auth login`"
        if self._token:
            token_advice += "; the token that was sent may not."
        else:
            token_advice += "; no token was sent."
        if kind == "revision":
            advice = "Open the archive again." if self.commit else "Check the part after the @."
        elif kind == "file" and name == ROOT:
            advice = "Check the path; an encrypted archive is named NAME.enc.nra."
        elif kind == "file":
            advice = "Publish the archive again."
        elif kind == "gated":
            advice = f"Ask for access on its page. {token_advice}"
        elif kind == "access":
            advice = token_advice
            if hub.repo_type == "model":
                advice += " A dataset's address starts with hf://datasets/."
        else:
            advice = "See its page."
        return f"{cause}. {advice}"
