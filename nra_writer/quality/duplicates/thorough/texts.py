"""Texts that are the same but for case, spacing or a few words. MinHash proposes pairs, and their words decide."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nra_writer.quality.duplicates.matches import MatchKind
from nra_writer.quality.duplicates.stats_table import Positions
from nra_writer.quality.duplicates.thorough.corpus import Corpus
from nra_writer.quality.duplicates.thorough.partitions import Rows, partitioned, ranks_among_equals
from nra_writer.quality.duplicates.thorough.words import (
    DIGEST_SIZE,
    Shingles,
    among,
    mixed,
    shared_part,
    shingles,
    words_in,
)

# Texts that share half of their shingles meet in some band 995 times in 1,000.
_BANDS = 40
_ROWS = 3
# In a shorter text one word may be the whole point, so it must be the same but for case and spacing.
_LEAST_EDITED = 25
SAME_TEXT = 0.75
# Boilerplate is looked for in up to this many texts, and in this many words at each end of a text.
_DRAWN = 2000
_DRAWN_WORDS = 2000
# A shingle is boilerplate if it is in this many of those texts, and in this share of them.
_LEAST_USES = 20
_LEAST_SHARE = 0.02
_BAND = np.dtype([("hash", "<u8"), ("position", "<u4")])


def boilerplate_of(corpora: Sequence[Corpus]) -> Shingles:
    """Return the sorted shingles that many texts repeat, such as those of a prompt, a licence or a menu.

    Sharing them is no sign of a copy. Only the two ends of an evenly spread selection of the texts are read.
    """
    boilerplate = [np.empty(0, np.uint64)]
    for corpus in filter(None, corpora):
        positions = corpus.positions[:: -(-len(corpus) // _DRAWN)].tolist()
        texts = (words_in(corpus[position]) for position in positions)
        ends = (np.concatenate([words[:_DRAWN_WORDS], words[_DRAWN_WORDS:][-_DRAWN_WORDS:]]) for words in texts)
        hashes, uses = np.unique(np.concatenate([np.unique(shingles(words)) for words in ends]), return_counts=True)
        boilerplate.append(hashes[uses >= max(_LEAST_USES, _LEAST_SHARE * len(positions))])
    return np.unique(np.concatenate(boilerplate))


def candidates(
    corpora: Sequence[Corpus], boilerplate: Shingles, advance: Callable[[float], None]
) -> Iterator[Positions]:
    """Yield batches of the pairs of texts that share a MinHash band, as rows of two positions, for the caller to check.

    However many texts share a band, each proposes at most three pairs: with the text before it, the first and the last.
    `advance` is called with each share of the work that is done.
    """
    total = sum(map(len, corpora))

    def bands() -> Iterator[Rows]:
        for corpus in corpora:
            for positions, features in corpus.batches():
                yield _bands(positions, features, boilerplate)
                advance(len(positions) / total / 2)

    for rows in partitioned(bands(), total * (_BANDS + 1), lambda rows: rows["hash"]):
        rows = rows.take(np.argsort(rows["hash"], kind="stable"))
        places = np.arange(len(rows))
        positions = rows["position"]
        # These count the rows with the same hash before each row, and after it.
        before = ranks_among_equals(rows["hash"])
        after = ranks_among_equals(rows["hash"][::-1])[::-1]
        later = places[before > 0]
        earlier = places[after > 0]
        ones = np.concatenate([later - 1, later - before[later], earlier])
        others = np.concatenate([later, later, earlier + after[earlier]])
        pairs = np.unique(positions[ones].astype(np.uint64) << 32 | positions[others])
        yield np.stack([pairs >> 32, pairs & 0xFFFF_FFFF], axis=1)
        advance(len(rows) / (total * (_BANDS + 1)) / 2)


def compare(one: bytes, other: bytes, boilerplate: Shingles) -> MatchKind | None:
    """Return how two texts differ, given their features, or None if they are not the same text.

    REFORMATTED means that only case and spacing differ. EDITED means that both are long enough, and each has most of
    the other's words, boilerplate aside.
    """
    if one[:DIGEST_SIZE] == other[:DIGEST_SIZE]:
        return MatchKind.REFORMATTED
    words = words_in(one)
    others = words_in(other)
    shorter, longer = sorted((len(words), len(others)))
    if 2 * shorter < longer or min(np.count_nonzero(words), np.count_nonzero(others)) < _LEAST_EDITED:
        return None
    same = shared_part(words, others, boilerplate) >= SAME_TEXT and shared_part(others, words, boilerplate) >= SAME_TEXT
    return MatchKind.EDITED if same else None


def _bands(positions: Positions, features: list[bytes], boilerplate: Shingles) -> Rows:
    """Return _BAND rows of a hash and a position for these texts. Texts that share a hash may be copies.

    Every text gets a row for its digest, which finds reformatted copies. A text that is long enough to count as edited
    also gets a row for each MinHash band of its shingles, boilerplate aside.
    """
    from rensa import RMinHash

    texts = list(map(words_in, features))
    all_shingles = shingles(np.concatenate(texts))
    is_used = (all_shingles != 0) & ~among(all_shingles, boilerplate)
    offsets = np.append(0, is_used.cumsum()[np.cumsum([len(words) for words in texts]) - 1]).astype(np.uint64)
    minima = RMinHash.digest_matrix_from_flat_token_hashes(all_shingles[is_used], offsets, _BANDS * _ROWS, 0).to_rows()
    hashes: Shingles = np.arange(_BANDS, dtype=np.uint64) << np.uint64(32)
    for row in np.array(minima, np.uint64).reshape(len(texts), _ROWS, _BANDS).swapaxes(0, 1):
        hashes = mixed(hashes + row)
    rows = np.empty((len(texts), _BANDS + 1), _BAND)
    rows["position"] = positions[:, None]
    rows["hash"][:, 1:] = hashes
    rows["hash"][:, 0] = np.frombuffer(b"".join(text_features[:DIGEST_SIZE] for text_features in features), "<u8")
    wanted = np.ones(rows.shape, bool)
    has_shingles = np.diff(offsets) > 0
    is_long_enough = [np.count_nonzero(words) >= _LEAST_EDITED for words in texts]
    wanted[:, 1:] = (has_shingles & is_long_enough)[:, None]
    return rows[wanted]
