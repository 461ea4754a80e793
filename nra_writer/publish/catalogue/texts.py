"""The catalogue, the card and the Croissant metadata, as one commit changes them together."""

from collections.abc import Mapping, Sequence

from nra_writer.publish.catalogue.card import CARD, with_our_section
from nra_writer.publish.catalogue.croissant import croissant_texts
from nra_writer.publish.catalogue.inventory import read_text
from nra_writer.publish.catalogue.schema import CatalogueEntry, Erasure, KeptVersion, ReleaseRecord, parse, updated
from nra_writer.publish.targets.base import CATALOGUE, Snapshot


def texts_with(
    snapshot: Snapshot,
    entries: Mapping[str, CatalogueEntry | None],
    record: ReleaseRecord | None = None,
    tags: Sequence[str] = (),
    *,
    altered: ReleaseRecord | None = None,
    erasures: list[Erasure] | None = None,
    kept: Mapping[str, list[KeptVersion]] | None = None,
    in_tag: bool = False,
) -> dict[str, bytes]:
    """Return the new bytes of the metadata, the card and the catalogue, by name, leaving out any that would stay.

    The arguments say what to put in the catalogue, as for `updated`. The catalogue comes last, so that it is written
    last. `in_tag` says that the files lie in a tag's own folder.
    """
    old = {name: read_text(snapshot, name) for name in (CARD, CATALOGUE)}
    catalogue = updated(old[CATALOGUE], entries, record, tags, altered=altered, erasures=erasures, kept=kept)
    parsed = parse(catalogue)
    card = with_our_section(old[CARD], parsed, snapshot.repo, snapshot.address(CARD), in_tag=in_tag)
    changed = {name: text for name, text in ((CARD, card), (CATALOGUE, catalogue)) if text != old[name]}
    return croissant_texts(snapshot, parsed) | changed
