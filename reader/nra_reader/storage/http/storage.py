"""Byte ranges from any HTTP server."""

from collections.abc import Sequence
from urllib.parse import quote

from yarl import URL

from nra_reader.errors import StorageError, UsageError
from nra_reader.storage.addresses import public_address
from nra_reader.storage.base import ROOT, Range, volume_folder
from nra_reader.storage.http import settings
from nra_reader.storage.http.client import (
    MAX_REDIRECTS,
    REDIRECTS,
    Response,
    basic_authorization,
    exact_url,
    origin_of,
    redirected,
)
from nra_reader.storage.http.network import network
from nra_reader.storage.http.remote import RemoteStorage

# A tag is a file's ETag or Last-Modified. A server that has given one file this many tags makes them up as it goes.
_MAX_TAGS = 32


class HttpStorage(RemoteStorage):
    """An archive on a plain HTTP server. A changed tag makes it check that the root file has not been replaced."""

    def __init__(self, address: str) -> None:
        super().__init__(public_address(address), settings.timeout())
        try:
            self._url = exact_url(address)
        except ValueError:
            raise UsageError(f"{self.address} is not a valid URL. Write http(s)://HOST[:PORT]/PATH.") from None
        self._authorization = basic_authorization(address)
        self._origin = origin_of(self._url)
        # The URL at which each file was last found, which spares every read the redirects.
        self._final_urls: dict[str, URL] = {}
        # The start of the root file as it was first read, and the tags that are known to mean that same file.
        self._head = b""
        self._tags: frozenset[str] = frozenset()

    def forget(self, ranges: Sequence[Range]) -> bool:
        """Forget the known tags, so that the next read checks whether the root file has been replaced. Return True.

        On a server that sends no tag, bytes that fail their check may be the first sign of a new file.
        """
        self._tags = frozenset()
        return True

    def _pin(self, response: Response) -> str:
        """Remember the root file's first bytes and its tag, and return its address and that tag."""
        self._head = bytes(response.body)
        self._tags = frozenset([_tag(response)])
        return f"{self.address}\n{_tag(response)}"

    async def _ask(self, name: str, offset: int, size: int) -> Response:
        """Fetch a range. If the root file comes with a new tag, check that it is still the same archive."""
        response = await self._follow(name, offset, size)
        # Volumes are named by their hash, so only the root file can turn into another archive.
        if name == ROOT and self._head:
            tag = _tag(response)
            if tag not in self._tags and len(self._tags) < _MAX_TAGS:
                await network().once((id(self), tag), lambda: self._accept_tag(tag))
        return response

    async def _accept_tag(self, tag: str) -> None:
        """Add a new tag to the known ones if the root file still starts as it did. Raise if it does not.

        A new tag alone proves nothing, since mirrors and a second upload of the same bytes change the tag too.
        """
        response = await self._follow(ROOT, 0, len(self._head))
        if response.body != self._head:
            raise self._replaced(ROOT)
        self._tags |= {tag}

    async def _follow(self, name: str, offset: int, size: int) -> Response:
        """Fetch a range, following redirects, and remember where the file was found. Raise if the server refuses.

        The address's credentials go to its own server only. If a remembered URL is refused, the original one is tried.
        """
        where = self._where(name)
        remembered = self._final_urls.get(name)
        url = remembered or self._original_url(name)
        for _ in range(MAX_REDIRECTS + 1):
            authorization = self._authorization if self._authorization and origin_of(url) == self._origin else None
            response = await self._client.send(url, (offset, size), authorization, where)
            if response.file_size is not None:
                self._final_urls[name] = url
                return response
            if response.status in REDIRECTS:
                url = redirected(url, response.headers, where)
            elif remembered and remembered != self._original_url(name):
                # The end of a redirect is often a signed URL, and those expire.
                url = self._original_url(name)
                remembered = None
            else:
                raise StorageError(
                    f"{where}: the server answers {response.status}. {self._advice(name, response.status)}"
                )
        raise StorageError(f"{where}: the server redirects more than {MAX_REDIRECTS} times. Check the address.")

    def _original_url(self, name: str) -> URL:
        """Return the URL of the root file or of a volume, before any redirect."""
        if name == ROOT:
            return self._url
        # The root's query is kept, since it may be a signature for the whole folder.
        path = f"{volume_folder(self._url.raw_path)}/{quote(self._checked(name), safe='')}"
        return self._url.with_path(path, encoded=True, keep_query=True)

    def _advice(self, name: str, status: int) -> str:
        """Return what the user should do about a file that the server refuses with this status."""
        if name in self._sizes:
            return "The file could be read earlier: it has been removed, or the credentials or signature have expired."
        if name != ROOT:
            return "Keep the folder of volumes beside its root file, and readable with the same credentials."
        if status in (401, 403):
            return "Check the address and its signature, or give credentials as https://USER:PASSWORD@HOST/PATH."
        return "Check the address."


def _tag(response: Response) -> str:
    """Return what tells this version of a file from others: its ETag, else its Last-Modified, else ""."""
    return response.headers.get("ETag") or response.headers.get("Last-Modified", "")
