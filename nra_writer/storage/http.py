"""Byte ranges from any HTTP server."""

from base64 import b64encode
from collections.abc import Sequence
from urllib.parse import quote, unquote_to_bytes, urlsplit

from yarl import URL

from nra_writer.errors import StorageError, UsageError
from nra_writer.storage import settings
from nra_writer.storage.base import ROOT, Range, volume_folder
from nra_writer.storage.client import MAX_REDIRECTS, REDIRECTS, Answer, exact_url, origin_of, redirected
from nra_writer.storage.hub_address import public_address
from nra_writer.storage.network import network
from nra_writer.storage.remote import RemoteStorage

# A server that has given one file this many tags makes them up as it goes.
_MAX_TAGS = 32


class HttpStorage(RemoteStorage):
    def __init__(self, address: str) -> None:
        super().__init__(public_address(address), settings.timeout())
        try:
            self._url = exact_url(address)
        except ValueError:
            raise UsageError(f"{self.address} is not a valid URL. Write http(s)://HOST[:PORT]/PATH.") from None
        parts = urlsplit(address)
        credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        self._authorization = f"Basic {b64encode(credentials).decode()}" if parts.username else None
        self._origin = origin_of(self._url)
        # Where each file was last found, which spares every read the redirects.
        self._found: dict[str, URL] = {}
        self._head = b""
        self._tags: frozenset[str] = frozenset()

    def forget(self, ranges: Sequence[Range]) -> bool:
        # Bytes that fail their check may be the first sign of a new file, on a server that sends no tag.
        self._tags = frozenset()
        return True

    def _pin(self, answer: Answer) -> str:
        self._head, self._tags = answer.body, frozenset([_tag(answer)])
        return f"{self.address}\n{_tag(answer)}"

    async def _ask(self, name: str, offset: int, size: int) -> Answer:
        answer = await self._follow(name, offset, size)
        # Volumes are named by their hash, so only the root file can turn into another archive.
        if name == ROOT and self._head and (tag := _tag(answer)) not in self._tags and len(self._tags) < _MAX_TAGS:
            await network().once((id(self), tag), lambda: self._admit(tag))
        return answer

    async def _admit(self, tag: str) -> None:
        """Mirrors, and a second upload of the same bytes, change the tag too. A new archive also starts differently."""
        if (await self._follow(ROOT, 0, len(self._head))).body != self._head:
            raise self._replaced(ROOT)
        self._tags |= {tag}

    async def _follow(self, name: str, offset: int, size: int) -> Answer:
        where = self._where(name)
        remembered = self._found.get(name)
        url = remembered or self._locate(name)
        for _ in range(MAX_REDIRECTS + 1):
            authorization = self._authorization if self._authorization and origin_of(url) == self._origin else None
            answer = await self._client.send(url, (offset, size), authorization, where)
            if answer.file_size is not None:
                self._found[name] = url
                return answer
            if answer.status in REDIRECTS:
                url = redirected(url, answer, where)
            elif remembered and remembered != self._locate(name):
                # The end of a redirect is often a signed URL, and those expire.
                url, remembered = self._locate(name), None
            else:
                raise StorageError(f"{where}: the server answers {answer.status}. {self._advice(name, answer.status)}")
        raise StorageError(f"{where}: the server redirects more than {MAX_REDIRECTS} times. Check the address.")

    def _locate(self, name: str) -> URL:
        if name == ROOT:
            return self._url
        # The query goes along: it may be a signature for the whole folder.
        path = f"{volume_folder(self._url.raw_path)}/{quote(self._checked(name), safe='')}"
        return self._url.with_path(path, encoded=True, keep_query=True)

    def _advice(self, name: str, status: int) -> str:
        if name in self._sizes:
            return "The file could be read earlier: it has been removed, or the credentials or signature have expired."
        if name != ROOT:
            return "Keep the folder of volumes beside its root file, and readable with the same credentials."
        if status in (401, 403):
            return "Check the address and its signature, or give credentials as https://USER:PASSWORD@HOST/PATH."
        return "Check the address."


def _tag(answer: Answer) -> str:
    return answer.headers.get("ETag") or answer.headers.get("Last-Modified", "")
