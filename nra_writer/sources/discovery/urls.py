"""Finds the files at plain http(s) URLs."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote, urlsplit

from nra_reader.errors import UsageError
from nra_reader.storage.addresses import public_address
from nra_reader.storage.retry import RetryableError
from nra_writer.net import web
from nra_writer.sources.base import Download
from nra_writer.sources.discovery.patterns import expand_braces
from nra_writer.sources.discovery.private import glob_for
from nra_writer.sources.download import checksum_and_size
from nra_writer.sources.files import SourceFile, SourceFiles

_AT_ONCE = 16


def find_at_urls(pattern: str) -> SourceFiles:
    """Return the files at a URL, which may hold a brace pattern. The server is asked for the size of each."""
    origin = public_address(pattern)
    path = urlsplit(origin).path
    if "*" in path or not path.rpartition("/")[2]:
        raise UsageError(
            f"{origin} names no file, and a plain server cannot be listed. "
            "Name each file, or use braces as in shard-{000..127}.tar."
        )
    # Names start below the last folder that the pattern fixes, so they stay the same when a range grows.
    name_start = len(origin.partition("{")[0].rpartition("/")[0]) + 1
    urls = expand_braces(pattern)
    names = [unquote(public_address(url)[name_start:]).removeprefix("/") for url in urls]
    if len(set(names)) < len(names):
        raise UsageError(f"The URLs of {origin} differ only in their queries, and samples are named after paths.")
    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        files = list(pool.map(_describe, urls, names))
    finally:
        pool.shutdown(cancel_futures=True)
    return SourceFiles(files, origin, asked_for=list(map(glob_for, names)))


def _describe(url: str, name: str) -> SourceFile:
    """Return the file at a URL, with its size and a stamp that changes with its content. Refuse a web page."""

    def ask(method: str, refusals: tuple[int, ...] = ()) -> SourceFile | None:
        """Describe the file from the response's headers, or return None if the status is one of `refusals`."""
        with web.request(method, url, accept=refusals) as response:
            if response.status >= 300:
                return None
            if "text/html" in response.headers.get("Content-Type", "") and not name.endswith((".html", ".htm")):
                raise UsageError(f"{public_address(url)} is a web page. Give the address of the file itself.")
            length = response.headers.get("Content-Length", "")
            size = int(length) if length.isdecimal() else 0
            return SourceFile(name, size, response.validator, url, "")

    def attempt() -> SourceFile:
        # A signed URL is often good for GET alone. The body of that GET is left unread.
        file = ask("HEAD", refusals=(400, 403, 405, 501)) or ask("GET")
        if file is None:
            raise RetryableError("refuses it")
        return file

    file = web.fetch_with_retries(attempt, url)
    if not file.stamp:
        # With no ETag and no date, only the content can tell one version of the file from the next.
        file.stamp, file.size = checksum_and_size(Download(url, file.size))
    return file
