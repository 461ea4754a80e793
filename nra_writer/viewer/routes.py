"""What the page may ask for. Whatever waits for the archive runs on a thread, so that other requests go on."""

import asyncio
import json
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from importlib.resources import files
from typing import Any

import msgspec
from aiohttp import web

from nra_reader.errors import NraError, UsageError
from nra_reader.reading.archive import Archive
from nra_writer.viewer import showing
from nra_writer.viewer.copies import CopySearch
from nra_writer.viewer.corrections import DROP_FILE, LABELS_FILE, Correction, Corrections
from nra_writer.viewer.finding import PAGE_SAMPLES, PageQuery, SampleFinder

# Each of the page's own files, by its address: its package, its path and its type. The colours are the report's.
_PAGE_FILES = {
    "": ("nra_writer.viewer", "page/index.html", "text/html"),
    "viewer.js": ("nra_writer.viewer", "page/viewer.js", "text/javascript"),
    "samples.js": ("nra_writer.viewer", "page/samples.js", "text/javascript"),
    "viewer.css": ("nra_writer.viewer", "page/viewer.css", "text/css"),
    "report.css": ("nra_writer.quality.report", "templates/report.css", "text/css"),
}
_DOWNLOAD = {"Content-Type": "application/octet-stream", "Content-Disposition": "attachment"}


class ViewerRoutes:
    """The handlers for one archive, which was opened whole and without `decode`."""

    def __init__(self, archive: Archive, name: str, listed_keys: Sequence[str] | None) -> None:
        """`listed_keys` are those of the samples that the page starts with, such as a query's result."""
        self._archive = archive
        self._name = name
        self._finder = SampleFinder(archive)
        self._listed = None if listed_keys is None else sorted(set(self._finder.positions_of(listed_keys)))
        self._copy_search = CopySearch(archive, self._finder)
        self.corrections = Corrections(self._finder)
        # A player asks for several ranges of one clip, and most clips are one chunk.
        self._read_chunk = lru_cache(2)(lambda extent: b"".join(archive.index.content.read([extent])))
        self._converted_clip = lru_cache(2)(partial(showing.converted_clip, archive))

    def under(self, prefix: str) -> list[web.RouteDef]:
        """Return the routes, each under a prefix that ends with a slash."""
        sample = prefix + "samples/{position:[0-9]{1,18}}"
        return [
            *(web.get(prefix + address, partial(_page_file, *file)) for address, file in _PAGE_FILES.items()),
            *(web.get(prefix + name, partial(self._saved_file, name)) for name in (LABELS_FILE, DROP_FILE)),
            web.get(prefix + "summary", self._summary),
            web.post(prefix + "page", self._page),
            web.post(prefix + "find", self._find),
            web.post(prefix + "previews", self._previews),
            web.post(prefix + "corrections", self._correct),
            web.get(sample, self._sample),
            web.get(sample + "/copies", self._copies),
            web.get(sample + "/stored", self._stored),
            web.get(sample + "/converted", self._converted),
        ]

    async def _summary(self, request: web.Request) -> web.Response:
        archive = self._archive
        summary = {
            "name": self._name,
            "samples": len(archive),
            "splits": list(archive.splits.items()),
            "fields": list(archive.features),
            "label_field": self._finder.label_field,
            "label_names": self._finder.label_names,
            "facts": self._finder.facts,
            "listed": None if self._listed is None else len(self._listed),
            "page_samples": PAGE_SAMPLES,
            "corrections": self.corrections.listed(),
        }
        return _json(summary)

    async def _page(self, request: web.Request) -> web.Response:
        query = msgspec.json.decode(await request.read(), type=PageQuery)
        marked = [correction.position for correction in self.corrections.listed()]
        among = {"all": None, "listed": self._listed, "marked": marked}[query.among]
        return _json(await asyncio.to_thread(self._finder.page, query, among))

    async def _find(self, request: web.Request) -> web.Response:
        sample_key = msgspec.json.decode(await request.read(), type=str)
        positions = await asyncio.to_thread(self._finder.positions_of, [sample_key])
        (heading,) = await asyncio.to_thread(self._finder.headings, positions)
        return _json(heading)

    async def _previews(self, request: web.Request) -> web.Response:
        positions = [self._checked(position) for position in msgspec.json.decode(await request.read(), type=list[int])]
        if len(positions) > PAGE_SAMPLES:
            raise UsageError(f"Ask for at most {PAGE_SAMPLES} previews at once.")
        return _json(await asyncio.to_thread(showing.in_brief, self._archive, positions))

    async def _correct(self, request: web.Request) -> web.Response:
        correction = msgspec.json.decode(await request.read(), type=Correction)
        self._checked(correction.position)
        return _json(await asyncio.to_thread(self.corrections.put, correction))

    async def _saved_file(self, name: str, request: web.Request) -> web.Response:
        return web.Response(body=self.corrections.save(name), headers=_DOWNLOAD)

    async def _sample(self, request: web.Request) -> web.Response:
        return _json(await asyncio.to_thread(showing.in_full, self._archive, self._position(request)))

    async def _copies(self, request: web.Request) -> web.Response:
        return _json(await asyncio.to_thread(self._copy_search.copies_of, self._position(request)))

    async def _stored(self, request: web.Request) -> web.StreamResponse:
        field = request.query.get("field", "")
        file = await asyncio.to_thread(showing.playable_file, self._archive, self._position(request), field)
        if file.segment:
            return await self._converted(request)
        span = _span_asked(request, file.size)
        return await _send(request, showing.pieces_of(file, span, self._read_chunk), span, file.size)

    async def _converted(self, request: web.Request) -> web.StreamResponse:
        clip = await asyncio.to_thread(self._converted_clip, self._position(request), request.query.get("field", ""))
        span = _span_asked(request, len(clip))
        return await _send(request, iter([clip[span.start : span.stop]]), span, len(clip))

    def _position(self, request: web.Request) -> int:
        return self._checked(int(request.match_info["position"]))

    def _checked(self, position: int) -> int:
        if not 0 <= position < len(self._archive):
            raise UsageError(f"There are {len(self._archive):,} samples, so none at {position:,}.")
        return position


async def _page_file(package: str, path: str, content_type: str, request: web.Request) -> web.Response:
    return web.Response(body=files(package).joinpath(path).read_bytes(), content_type=content_type, charset="utf-8")


def _json(value: Any) -> web.Response:
    """Return a JSON answer. Python's encoder writes it, since msgspec's refuses half of a surrogate pair."""
    return web.Response(text=json.dumps(msgspec.to_builtins(value)), content_type="application/json")


def _span_asked(request: web.Request, size: int) -> range:
    """Return the bytes that a request's `Range` asks for, which without one are all."""
    try:
        span = range(size)[request.http_range]
    except ValueError:
        span = range(0)
    if not span:
        raise web.HTTPRequestRangeNotSatisfiable(headers={"Content-Range": f"bytes */{size}"})
    return span


async def _send(request: web.Request, pieces: Iterator[bytes], span: range, size: int) -> web.StreamResponse:
    """Send a span of a file for as long as the player listens. It hangs up when it has enough, or when it seeks."""
    # The first piece is read before the answer starts, so that a failure can still be told.
    piece = await asyncio.to_thread(next, pieces, b"")
    response = web.StreamResponse(headers=_DOWNLOAD | {"Accept-Ranges": "bytes"})
    response.content_length = len(span)
    if "Range" in request.headers:
        response.set_status(206)
        response.headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
    try:
        await response.prepare(request)
        while piece:
            await response.write(piece)
            piece = await asyncio.to_thread(next, pieces, b"")
    except (ConnectionError, NraError):
        # The answer has begun, so only a closed connection can say that it is cut short.
        response.force_close()
    return response
