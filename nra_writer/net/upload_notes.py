"""Our own record of unfinished uploads, for a store that lists them only by their exact key, as MinIO does.

A note is a small hidden object in the folder that the upload goes to. It is written before the first part and deleted
when the upload ends, so a purge finds the parts of a killed run without knowing their keys.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress

import msgspec
from msgspec import Struct

from nra_reader.storage.addresses import S3Address
from nra_writer.net import bucket

_NAME_START = ".nra-upload-"


class _Note(Struct):
    # The object's name within the note's folder.
    name: str
    id: str


def write(address: S3Address, id_: str) -> None:
    """Store a note that the upload with this id to `address` is unfinished."""
    note = _Note(address.key.rpartition("/")[2], id_)
    bucket.put(_note_address(address, id_), msgspec.json.encode(note))


def delete(address: S3Address, id_: str) -> None:
    """Delete the note of the upload with this id to `address`, if it has one."""
    # Most stores need no note, and in a versioned bucket even deleting a missing object leaves a marker.
    note_address = _note_address(address, id_)
    if bucket.head(note_address):
        bucket.delete([note_address])


def under(folder: S3Address) -> Iterator[tuple[S3Address, str]]:
    """Yield the address and the id of each noted upload in this folder or below it. It lists every object there."""
    for key, _ in bucket.list_prefix(folder):
        if not key.rpartition("/")[2].startswith(_NAME_START):
            continue
        note_address = folder._replace(key=key)
        stored = bucket.get(note_address)
        if stored is None:
            continue
        # An object that only has a name like a note's is someone else's.
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            note = msgspec.json.decode(stored.content, type=_Note)
            yield _beside(note_address, note.name), note.id


def _note_address(address: S3Address, id_: str) -> S3Address:
    """Return where the note of an upload lies: beside the upload's object, and named by a hash of its id."""
    # An id may be too long for a name, or hold a slash.
    return _beside(address, _NAME_START + hashlib.sha256(id_.encode()).hexdigest()[:32])


def _beside(address: S3Address, name: str) -> S3Address:
    """Return the address of the object called `name` in the same folder as `address`."""
    folder, slash, _ = address.key.rpartition("/")
    return address._replace(key=folder + slash + name)
