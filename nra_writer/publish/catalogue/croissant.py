"""Croissant metadata, by which search engines and dataset tools learn what a target holds.

It is made from the catalogue's entries of plain archives alone, so it says nothing of an encrypted one.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from nra_reader.limits import MAX_CATALOGUE_BYTES
from nra_writer.publish.catalogue.schema import Catalogue, CatalogueEntry, FieldSummary
from nra_writer.publish.targets.base import Snapshot

CROISSANT = "croissant.json"
# A file that names this publisher of the metadata is ours to rewrite.
_PUBLISHER = {"@type": "sc:Organization", "name": "nra-pipeline"}
_MEDIA_TYPE = "application/x-nra"
_DATA_TYPES = {
    "audio": "sc:AudioObject",
    "bool": "sc:Boolean",
    "date": "sc:Date",
    "datetime": "sc:DateTime",
    "float": "sc:Float",
    "image": "sc:ImageObject",
    "int": "sc:Integer",
    "text": "sc:Text",
    "video": "sc:VideoObject",
}
# With classes, a field of one of these types holds their numbers: one a sample, or several.
_NUMBERED_TYPES = ("label", "list", "tensor")
_CROISSANT_TERMS = (
    "citeAs", "column", "extract", "field", "fileObject", "fileProperty", "fileSet", "format", "includes",
    "isLiveDataset", "jsonPath", "key", "md5", "parentField", "path", "recordSet", "references", "regex", "repeated",
    "replace", "samplingRate", "separator", "source", "subField", "transform", "equivalentProperty",
)  # fmt: skip
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": "http://mlcommons.org/croissant/",
    "rai": "http://mlcommons.org/croissant/RAI/",
    "dct": "http://purl.org/dc/terms/",
    "conformsTo": "dct:conformsTo",
    "data": {"@id": "cr:data", "@type": "@json"},
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    "examples": {"@id": "cr:examples", "@type": "@json"},
    **{term: f"cr:{term}" for term in _CROISSANT_TERMS},
}

Node = dict[str, Any]


def plain_archives(catalogue: Catalogue) -> dict[str, CatalogueEntry]:
    return {file: entry for file, entry in catalogue.archives.items() if not entry.encrypted}


def croissant_texts(snapshot: Snapshot, catalogue: Catalogue) -> dict[str, bytes]:
    """Return the new metadata under its file name, or nothing if there is none to write or the file is the owner's."""
    size = snapshot.sizes().get(CROISSANT)
    if size is None:
        return {CROISSANT: croissant_of(catalogue, snapshot)} if plain_archives(catalogue) else {}
    if size > MAX_CATALOGUE_BYTES:
        return {}
    old = snapshot.read(CROISSANT)
    new = croissant_of(catalogue, snapshot)
    return {CROISSANT: new} if new != old and _is_ours(old) else {}


def croissant_of(catalogue: Catalogue, snapshot: Snapshot) -> bytes:
    """Return the metadata of the catalogue's plain archives. Its addresses are relative, so it holds under any tag."""
    archives = plain_archives(catalogue)
    repo = snapshot.repo
    about = [f"{file}: {entry.description}" for file, entry in archives.items() if entry.description]
    document = {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.0",
        "name": repo.id if repo else ", ".join(file.removesuffix(".nra") for file in archives) or "No plain archives",
        "description": "\n".join([*about, "These are NRA archives, which nra_reader.open reads."]),
        "url": repo and repo.url,
        "license": sorted({entry.license for entry in archives.values() if entry.license}),
        "creditText": sorted({entry.credit for entry in archives.values() if entry.credit}),
        "datePublished": max((entry.published[:10] for entry in archives.values()), default=None),
        "sdPublisher": _PUBLISHER,
        "distribution": [node for file, entry in archives.items() for node in _file_objects(file, entry)],
        "recordSet": [node for file, entry in archives.items() for node in _record_sets(file, entry)],
    }
    return json.dumps({name: value for name, value in document.items() if value}, indent=2).encode() + b"\n"


def _is_ours(content: bytes) -> bool:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError):
        return False
    return isinstance(document, dict) and document.get("sdPublisher") == _PUBLISHER


def _file_objects(file: str, entry: CatalogueEntry) -> Iterator[Node]:
    """Yield a node for each of an archive's volumes, and for its root file."""
    for path, (size, sha256) in entry.files(file).items():
        yield {
            "@type": "cr:FileObject",
            "@id": path,
            "name": path,
            "contentUrl": path,
            "contentSize": f"{size} B",
            "encodingFormat": _MEDIA_TYPE,
            "sha256": sha256,
        }


def _record_sets(file: str, entry: CatalogueEntry) -> Iterator[Node]:
    """Yield the record set of an archive's samples, and those that list its splits and its classes."""
    samples = f"{file}/samples"
    fields = [_stored_field(file, "__key__", "sc:Text", "The sample's key.")]
    if entry.counts.splits:
        rows = list(entry.counts.splits.items())
        yield _listed(f"{file}/splits", {"name": "sc:Text", "samples": "sc:Integer"}, rows) | {"dataType": "cr:Split"}
        split = _stored_field(file, "__split__", "sc:Text", "The sample's split.")
        fields.append(split | {"references": {"field": {"@id": f"{file}/splits/name"}}})
    for name, summary in (entry.features or {}).items():
        field = _stored_field(file, name, _data_type(summary), f"A field of the type {summary.type}.")
        if summary.type in ("list", "tensor") and summary.classes:
            field["repeated"] = True
        # The catalogue has only the start of a long list of classes, which would be untrue as the whole.
        if summary.type in _NUMBERED_TYPES and summary.names and len(summary.names) == summary.classes:
            classes = f"{file}/classes/{_escaped(name)}"
            yield _listed(classes, {"number": "sc:Integer", "name": "sc:Text"}, list(enumerate(summary.names)))
            field["references"] = {"field": {"@id": f"{classes}/number"}}
        fields.append(field)
    yield {
        "@type": "cr:RecordSet",
        "@id": samples,
        "name": file.removesuffix(".nra"),
        "description": f"The {entry.counts.samples:,} samples of {file}.",
        "key": {"@id": f"{samples}/__key__"},
        "field": fields,
    }


def _stored_field(file: str, name: str, data_type: str, description: str) -> Node:
    return {
        "@type": "cr:Field",
        "@id": f"{file}/samples/{_escaped(name)}",
        "name": name,
        "description": description,
        "dataType": data_type,
        "source": {"fileObject": {"@id": file}, "extract": {"column": name}},
    }


def _data_type(summary: FieldSummary) -> str:
    """Return Croissant's type for a field. It has none for lists, dicts or other files, which are stated as text."""
    if summary.type in _NUMBERED_TYPES and summary.classes:
        return "sc:Integer"
    return _DATA_TYPES.get(summary.type, "sc:Text")


def _listed(node_id: str, columns: Mapping[str, str], rows: Sequence[Sequence[object]]) -> Node:
    """Return a record set that holds its own rows. `columns` has each one's type, and the first is the key."""
    ids = [f"{node_id}/{name}" for name in columns]
    return {
        "@type": "cr:RecordSet",
        "@id": node_id,
        "name": node_id,
        "key": {"@id": ids[0]},
        "field": [
            {"@type": "cr:Field", "@id": f"{node_id}/{name}", "name": name, "dataType": data_type}
            for name, data_type in columns.items()
        ],
        "data": [dict(zip(ids, row, strict=True)) for row in rows],
    }


def _escaped(name: str) -> str:
    """Return a user's name as one part of a node's id, which is a relative address."""
    return quote(name, safe="", errors="backslashreplace").replace(".", "%2E")
