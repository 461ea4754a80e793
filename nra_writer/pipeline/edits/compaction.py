"""Folding an archive's layers in. That is a build whose source is the edited archive."""

from pathlib import Path

from msgspec.structs import replace

import nra_reader
from nra_reader.format.keys import Key
from nra_reader.units import parse_size
from nra_writer.manifest import Manifest
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.planning import plan_build
from nra_writer.pipeline.rekey import manifest_of_copy
from nra_writer.sources.archive import listing_of, shards_of_archive
from nra_writer.sources.cuts import Room


def plan_compaction(address: str, key: Key | None, like: Manifest, work: Path) -> Plan:
    """Return the plan that writes the archive at `address` with no layers.

    The copy has the name, and the `archive` and `run` sections, of the manifest `like`.
    """
    with nra_reader.open(address, key=key) as archive:
        room = Room(parse_size(like.archive.volume_size))
        listing = listing_of(archive, address, shards_of_archive(archive, address, room))
        manifest = manifest_of_copy(address, archive)
    settings = replace(like.archive, drop_duplicates="none")
    return plan_build(replace(manifest, name=like.name, archive=settings, run=like.run), work, key, listing=listing)
