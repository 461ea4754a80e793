"""Finding a passage of one archive, such as a benchmark's question, inside a document of another.

A passage's anchors are its longer shingles with the lowest hashes, a bottom-k MinHash sketch. Every shingle of the
documents is looked up among them. Where two anchors of a passage turn up, the words around them decide.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nra_reader.batching import batched_by_size
from nra_writer.quality.duplicates.matches import MatchKind, Pair
from nra_writer.quality.duplicates.stats_table import Positions
from nra_writer.quality.duplicates.thorough import partitions, texts
from nra_writer.quality.duplicates.thorough.corpus import Corpus
from nra_writer.quality.duplicates.thorough.partitions import Rows, ranks_among_equals
from nra_writer.quality.duplicates.thorough.words import (
    SHINGLE,
    Shingles,
    Words,
    among,
    shared_part,
    shingles,
    words_in,
)

# A passage needs this many words, since shorter phrases recur in unrelated documents.
LEAST_PASSAGE = 13
# The words in an anchor, the anchors of a passage, and how many of an item's anchors a document must hold.
_ANCHOR_WORDS = 5
_ANCHORS = 16
_LEAST_HITS = 2
# A document holds a passage if it has this share of the passage's words.
_CONTAINED = 0.8
_HITS_AT_ONCE = 1 << 18
_FILTER_BITS = 24
# `start` and `length` place the passage among its sample's words, and `offset` the anchor in the passage.
_ANCHOR = np.dtype([("hash", "<u8"), ("position", "<u4"), ("start", "<u4"), ("length", "<u4"), ("offset", "<u4")])


class _Suspect(NamedTuple):
    """A passage that a document may hold, since they share anchors."""

    # The document's index in its batch, and the position of the item that the passage is from.
    document: int
    item: int
    # Where the passage lies among the item's words.
    passage: slice
    # The word of the document at which each shared anchor says that the passage starts, in rising order.
    starts: list[int]


def contained(items: Corpus, documents: Corpus, advance: Callable[[float], None]) -> Iterator[Pair]:
    """Yield a pair for each item and document where the document holds one of the item's passages.

    As many of the items' anchors as fit in memory are indexed at a time, and all the documents are read for each such
    index. `advance` is called with each share of the work that is done.
    """
    # Only the items' boilerplate is ignored: an item that many documents quote is the worst leak of all.
    boilerplate = texts.boilerplate_of([items])
    anchors = ((len(positions), _anchors(positions, features, boilerplate)) for positions, features in items.batches())
    for block in batched_by_size(anchors, lambda batch: len(batch[1]), partitions.ROWS_AT_ONCE):
        share = sum(count for count, _ in block) / len(items)
        index = _AnchorIndex([rows for _, rows in block])
        for positions, features in documents.batches():
            for suspect in index.suspects_in(features):
                item = items[suspect.item]
                document = features[suspect.document]
                if _holds(words_in(document), words_in(item)[suspect.passage], suspect.starts, boilerplate):
                    change = texts.compare(item, document, boilerplate) or MatchKind.CONTAINED
                    yield Pair(suspect.item, int(positions[suspect.document]), change)
            advance(share * len(positions) / len(documents))


class _AnchorIndex:
    """The anchors of some items' passages, sorted by hash, so that a document's shingles can be looked up."""

    def __init__(self, batches: list[Rows]) -> None:
        self._anchors = np.concatenate(batches)
        self._anchors = self._anchors.take(np.argsort(self._anchors["hash"]))
        self._hashes = self._anchors["hash"].copy()
        # This table of the hashes' top bits rules out most shingles, much more quickly than a binary search.
        self._filter = np.zeros(1 << _FILTER_BITS, bool)
        self._filter[self._hashes >> 64 - _FILTER_BITS] = True

    def suspects_in(self, documents: list[bytes]) -> Iterator[_Suspect]:
        """Yield the passages that share anchors with each of these documents, which are given by their features."""
        words, document_starts = _joined(documents)
        hashes = shingles(words, _ANCHOR_WORDS)
        places = np.flatnonzero(self._filter[hashes >> 64 - _FILTER_BITS])
        places = places[among(hashes[places], self._hashes)]
        # Several passages may have the same anchor, so the shingle at each place hits a range of the index.
        first_anchors = self._hashes.searchsorted(hashes[places], "left")
        anchor_counts = self._hashes.searchsorted(hashes[places], "right") - first_anchors
        owners = document_starts.searchsorted(places, "right") - 1
        for piece in _whole_documents(owners, anchor_counts):
            hits = np.repeat(piece, anchor_counts[piece])
            anchors = self._anchors.take(first_anchors[hits] + ranks_among_equals(hits))
            yield from _suspects(anchors, owners[hits], places[hits] - document_starts[owners[hits]])


def _joined(features: list[bytes]) -> tuple[Words, Positions]:
    """Return the words of several texts as one array, and the index at which each text starts in it."""
    words_by_text = list(map(words_in, features))
    return np.concatenate(words_by_text), np.cumsum([0, *map(len, words_by_text[:-1])])


def _anchors(positions: Positions, features: list[bytes], boilerplate: Shingles) -> Rows:
    """Return an _ANCHOR row for each anchor of the passages of these samples, given by position and features.

    A passage's anchors are its shingles with the lowest hashes, boilerplate aside. A short passage has none.
    """
    words, sample_starts = _joined(features)
    passage_ends = np.flatnonzero(words == 0)
    passage_starts = np.append(0, passage_ends[:-1] + 1)
    passage_lengths = passage_ends - passage_starts
    hashes = shingles(words, _ANCHOR_WORDS)
    # A shingle that contains a shorter shingle of boilerplate cannot be an anchor.
    is_boilerplate = among(shingles(words), boilerplate)
    for step in range(_ANCHOR_WORDS - SHINGLE + 1):
        hashes[: len(hashes) - step][is_boilerplate[step:]] = 0
    places = np.flatnonzero(hashes)
    passages = passage_ends.searchsorted(places)
    # The shingles are sorted by passage and then by hash, and the first few of each passage are taken.
    order = np.argsort(passages.astype(np.uint64) << 32 | hashes[places] & 0xFFFF_FFFF, kind="stable")
    is_lowest = ranks_among_equals(passages[order]) < _ANCHORS
    order = order[is_lowest & (passage_lengths[passages[order]] >= LEAST_PASSAGE)]
    places = places[order]
    passages = passages[order]
    owners = sample_starts.searchsorted(places, "right") - 1
    rows = np.empty(len(places), _ANCHOR)
    rows["hash"] = hashes[places]
    rows["position"] = positions[owners]
    rows["start"] = passage_starts[passages] - sample_starts[owners]
    rows["length"] = passage_lengths[passages]
    rows["offset"] = places - passage_starts[passages]
    return rows


def _whole_documents(owners: Positions, counts: Positions) -> list[Positions]:
    """Split the indexes of matched shingles into pieces of about _HITS_AT_ONCE hits, to bound the memory.

    `owners` is each shingle's document, in rising order, and `counts` how many anchors it hits. No document is split.
    """
    hits_before_document = (counts.cumsum() - counts)[owners.searchsorted(owners)]
    return np.split(np.arange(len(owners)), np.flatnonzero(np.diff(hits_before_document // _HITS_AT_ONCE)) + 1)


def _suspects(anchors: Rows, owners: Positions, places: Positions) -> Iterator[_Suspect]:
    """Yield a suspect for each passage that was hit, where the document and the item share enough anchors.

    The arguments have an entry for each hit: the anchor, the document that holds it, and its word index there.
    """
    _, pair_numbers, hits = np.unique(owners << 32 | anchors["position"], return_inverse=True, return_counts=True)
    has_enough = hits[pair_numbers] >= _LEAST_HITS
    guesses = defaultdict(list)
    columns = (anchors[has_enough].tolist(), owners[has_enough].tolist(), places[has_enough].tolist())
    for (_, item, start, length, offset), owner, place in zip(*columns, strict=True):
        guesses[owner, item, start, length].append(place - offset)
    for (owner, item, start, length), starts in guesses.items():
        yield _Suspect(owner, item, slice(start, start + length), sorted(starts))


def _holds(document: Words, passage: Words, guesses: list[int], boilerplate: Shingles) -> bool:
    """Return whether the document has most of the passage's words near one of the guessed starts.

    `guesses` rise, and one that lies close after the last that was tried is passed over.
    """
    slack = len(passage) // 4
    last_tried = None
    for guess in guesses:
        if last_tried is None or guess > last_tried + slack // 2:
            last_tried = guess
            excerpt = document[max(0, guess - slack) : max(0, guess + len(passage) + slack)]
            if shared_part(passage, excerpt, boilerplate) >= _CONTAINED:
                return True
    return False
