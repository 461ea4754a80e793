"""Byte ranges from a repo on the Hugging Face Hub, at one commit.

The Hub limits look-ups to a few thousand in five minutes. So each file is looked up once, and its ranges
come from the signed URL that the look-up gives, until that expires.
"""

import asyncio
import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

from yarl import URL

from nra_writer.errors import StorageError, UsageError
from nra_writer.storage import hub_settings, settings
from nra_writer.storage.base import ROOT, volume_folder
from nra_writer.storage.client import MAX_REDIRECTS, REDIRECTS, Answer, exact_url, origin_of, redirected
from nra_writer.storage.hub_address import HubAddress, public_address
from nra_writer.storage.network import Network, network
from nra_writer.storage.noticeboard import Noticeboard
from nra_writer.storage.remote import RemoteStorage
from nra_writer.storage.retry import jitter, retrying

# Every rank's URLs expire at about the same moment. They spread their look-ups over this many seconds.
RENEWAL_JITTER = 0.5
_MAX_RENEWALS = 3
# How long a token is used before it is looked for again: a login may be renewed during a long run.
_TOKEN_SECONDS = 60


class _Location(NamedTuple):
    url: URL
    content_hash: str
    found_at: float


class HubStorage(RemoteStorage):
    def __init__(self, address: HubAddress, token: str | None) -> None:
        super().__init__(str(address), settings.timeout("HF_HUB_DOWNLOAD_TIMEOUT"))
        if not address.path:
            raise UsageError(f"{address} is a whole repo. Name an archive in it, such as {address}/NAME.nra.")
        if hub_settings.is_offline():
            raise StorageError(f"{address}: HF_HUB_OFFLINE forbids reaching the Hub. Unset it, or open a local file.")
        try:
            self._endpoint = exact_url(hub_settings.endpoint())
        except ValueError:
            shown = public_address(hub_settings.endpoint())
            raise UsageError(f"HF_ENDPOINT is {shown!r}. Set it to a URL such as https://huggingface.co.") from None
        self._hub = address
        self._origin = origin_of(self._endpoint)
        self.commit: str | None = None
        self._given_token = token
        self._token: str | None = None
        self._token_expiry = 0.0
        self._locations: dict[str, _Location] = {}
        self._board = Noticeboard()

    def __getstate__(self) -> dict[str, Any]:
        # A token from the environment stays out of the pickle: the copy finds it for itself.
        return {**self.__dict__, "_token": None, "_token_expiry": 0.0, "_locations": dict(self._locations)}

    def prepare(self, names: Sequence[str]) -> None:
        async def look_up(name: str) -> None:
            await retrying(lambda: self._locate(name), self._retries, contacted=True, where=self._where(name))

        self._network().map(self._origin, look_up, names)

    def _network(self) -> Network:
        # On the caller's thread, since finding a token may block.
        if time.monotonic() >= self._token_expiry:
            self._token = hub_settings.find_token(self._given_token)
            self._token_expiry = time.monotonic() + _TOKEN_SECONDS
        return network()

    def _pin(self, answer: Answer) -> str:
        return self._locations[ROOT].content_hash or f"{self.address}\n{self.commit}"

    async def _ask(self, name: str, offset: int, size: int) -> Answer:
        where = self._where(name)
        location = None
        for _ in range(_MAX_RENEWALS + 1):
            location = await self._locate(name, refused=location)
            url = location.url
            for _ in range(MAX_REDIRECTS):
                answer = await self._send(url, (offset, size), where)
                if answer.status not in REDIRECTS:
                    break
                url = redirected(url, answer, where)
            if answer.file_size is not None:
                return answer
        raise StorageError(
            f"{where}: {url.host} answers {answer.status} even to a fresh download URL. "
            "Check that no proxy or firewall blocks that host."
        )

    async def _locate(self, name: str, refused: _Location | None = None) -> _Location:
        known = self._locations.get(name)
        if known is not None and known is not refused:
            return known
        return await network().once((id(self), name), lambda: self._renew(name, refused))

    async def _renew(self, name: str, refused: _Location | None) -> _Location:
        if refused:
            await asyncio.sleep(jitter(0, RENEWAL_JITTER))
        async with self._board.held(name):
            location = self._posted(name)
            if location is None or (refused and location.found_at == refused.found_at):
                location = await self._resolve(name)
                self._board.write(name, json.dumps([self.commit, str(location.url), *location[1:]]).encode())
        self._locations[name] = location
        return location

    def _posted(self, name: str) -> _Location | None:
        with suppress(ValueError):
            commit, url, content_hash, found_at = json.loads(self._board.read(name))
            if commit == self.commit:
                return _Location(URL(url, encoded=True), content_hash, found_at)
        return None

    async def _resolve(self, name: str) -> _Location:
        """Asks with no Range header: a URL that was signed for one range serves no other."""
        where, url, commit = self._where(name), self._resolve_url(name), None
        for _ in range(MAX_REDIRECTS):
            answer = await self._send(url, None, where)
            commit = commit or answer.headers.get("X-Repo-Commit")
            if answer.status == 200:
                break
            if answer.status not in REDIRECTS:
                raise StorageError(f"{where}: {self._refusal(name, answer)}")
            # A redirect that names no commit is a renamed repo, or a mirror passing the request on.
            url = redirected(url, answer, where)
            if commit and ("X-Linked-Etag" in answer.headers or origin_of(url) != self._origin):
                break
        if not commit or not re.fullmatch(r"[0-9a-f]{40,64}", commit):
            raise StorageError(f"{where}: {self._endpoint.host} names no commit, as the Hub would. Check HF_ENDPOINT.")
        self.commit = self.commit or commit
        if commit != self.commit:
            raise self._replaced(name)
        # A small file comes from the Hub itself, and must be asked for by its commit.
        url = self._resolve_url(name) if answer.status == 200 else url
        return _Location(url, answer.headers.get("X-Linked-Etag", ""), time.time())

    async def _send(self, url: URL, span: tuple[int, int] | None, where: str) -> Answer:
        authorization = f"Bearer {self._token}" if self._token and origin_of(url) == self._origin else None
        return await self._client.send(url, span, authorization, where)

    def _resolve_url(self, name: str) -> URL:
        hub = self._hub
        repo = hub.repo_id if hub.repo_type == "model" else f"{hub.repo_type}s/{hub.repo_id}"
        revision = quote(self.commit or hub.revision or "main", safe="")
        path = hub.path if name == ROOT else f"{volume_folder(hub.path)}/{self._checked(name)}"
        return exact_url(f"{str(self._endpoint).rstrip('/')}/{repo}/resolve/{revision}/{quote(path)}")

    def _refusal(self, name: str, answer: Answer) -> str:
        hub, code = self._hub, answer.headers.get("X-Error-Code")
        repo = f"the {hub.repo_type} repo {hub.repo_id}"
        token = "Set HF_TOKEN to a token that may read it, or run `hf auth login`"
        token += "; the token that was sent may not." if self._token else "; no token was sent."
        if code == "RevisionNotFound" and self.commit:
            return f"commit {self.commit} has gone from the history of {repo}. Open the archive again."
        if code == "RevisionNotFound":
            return f"{repo} has no branch, tag or commit {hub.revision or 'main'!r}. Check the part after the @."
        if code == "EntryNotFound":
            advice = "Check the path; an encrypted archive is named NAME.enc.nra."
            return f"{repo} has no such file. {advice if name == ROOT else 'Publish the archive again.'}"
        if code == "GatedRepo":
            return f"{repo} is gated ({answer.status}). Ask for access on its page. {token}"
        if answer.status in (401, 403, 404) and code != "EgressLimitReached":
            hint = " A dataset's address starts with hf://datasets/." if hub.repo_type == "model" else ""
            return f"{repo} is private, gated or does not exist ({answer.status}). {token}{hint}"
        said = answer.headers.get("X-Error-Message", "")[:300]
        return f"the Hub answers {answer.status}{f' ({said!r})' if said else ''}. See the page of {repo}."
