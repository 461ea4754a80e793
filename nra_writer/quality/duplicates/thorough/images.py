"""Proposing pairs of images that share keypoints, without comparing all pairs.

As in the search on fingerprints, each round sorts the codes by some of their bits. A keypoint votes for the image of
its closest neighbour, and each image proposes the few that got most of its votes.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nra_writer.quality.duplicates.search import bit_tables
from nra_writer.quality.duplicates.stats_table import Positions
from nra_writer.quality.duplicates.thorough.corpus import Corpus
from nra_writer.quality.duplicates.thorough.keypoints import KEYPOINTS, keypoints_in
from nra_writer.quality.duplicates.thorough.partitions import (
    Rows,
    count_partitions,
    differs_from_previous,
    partitioned,
    ranks_among_equals,
)

_ROUNDS = 12
_NEIGHBOURS = 8
# The most bits, out of 128, by which the codes of a vote differ.
_REACH = 18
_LEAST_VOTES = 2
# This estimate leaves room for the votes of a collection in which most images have a copy.
_VOTES_A_KEYPOINT = 4
_PROPOSALS = 4
# About this share of the time goes to checking the pairs.
_CHECKING = 0.4
_STRETCH = 1 << 15
_CODE = np.dtype([("key", "<u4"), ("position", "<u4"), ("even", "<u8"), ("odd", "<u8"), ("place", "<u8")])
_VOTE = np.dtype([("one", "<u4"), ("other", "<u4"), ("place", "<u4")])


def candidates(corpora: Sequence[Corpus], advance: Callable[[float], None]) -> Iterator[Positions]:
    """Yield batches of the pairs of images that share keypoints, as rows of two positions, for the caller to check.

    With two corpora, each pair has an image of each. `advance` is called with each share of the work that is done.
    """
    keypoint_count = sum(map(len, corpora)) * KEYPOINTS
    expected_votes = _VOTES_A_KEYPOINT * keypoint_count
    partition_count = count_partitions(expected_votes)
    unchecked_partitions = partition_count
    for votes in partitioned(_all_votes(corpora, keypoint_count, advance), expected_votes, lambda rows: rows["one"]):
        pairs = _most_voted(votes)
        batches = np.array_split(pairs, len(pairs) // 1024 + 1)
        for batch in batches:
            yield batch
            advance(_CHECKING / partition_count / len(batches))
        unchecked_partitions -= 1
    # A partition without votes is never yielded, and its share of the progress is still due.
    advance(_CHECKING * unchecked_partitions / partition_count)


def _all_votes(corpora: Sequence[Corpus], keypoint_count: int, advance: Callable[[float], None]) -> Iterator[Rows]:
    """Yield the votes of every round, in which the keypoints are sorted by other bits and vote for their neighbours.

    `keypoint_count` is the most keypoints that the corpora can have. `advance` is given the shares of the work done.
    """
    second = int(corpora[1].positions[0]) if len(corpora) > 1 else None
    for number in range(_ROUNDS):
        share_left = 1.0
        for codes in partitioned(_codes(corpora, number), keypoint_count, lambda rows: rows["key"] >> 20):
            # Sorting each key with its row's index in the low 32 bits is a quick, stable argsort.
            order = codes["key"].astype(np.uint64) << 32 | np.arange(len(codes), dtype=np.uint64)
            order.sort()
            stretches = (order[at : at + _STRETCH + _NEIGHBOURS] & 0xFFFF_FFFF for at in range(0, len(order), _STRETCH))
            yield np.concatenate([_votes(codes.take(stretch), second) for stretch in stretches])
            share_left -= len(codes) / keypoint_count
            advance(len(codes) / keypoint_count * (1 - _CHECKING) / _ROUNDS)
        advance(share_left * (1 - _CHECKING) / _ROUNDS)


def _codes(corpora: Sequence[Corpus], number: int) -> Iterator[Rows]:
    """Yield a _CODE row for every keypoint of every image, in batches, with its sort key for round `number`."""
    tables = (bit_tables(number) >> 32).astype(np.uint32)
    for corpus in corpora:
        for positions, features in corpus.batches():
            points_by_image = list(map(keypoints_in, features))
            points = np.frombuffer(b"".join(map(np.ndarray.tobytes, points_by_image)), points_by_image[0].dtype)
            rows = np.zeros(len(points), _CODE)
            rows["position"] = np.repeat(positions, list(map(len, points_by_image)))
            rows["even"] = points["even"]
            rows["odd"] = points["odd"]
            # SIFT gives one place several keypoints, which must not vote as several.
            rows["place"] = points["x"].view("<u2").astype(np.uint32) << 16 | points["y"].view("<u2")
            octets = points["even"].copy().view(np.uint8).reshape(-1, 8)
            rows["key"] = np.bitwise_or.reduce([table.take(octets[:, at]) for at, table in enumerate(tables)])
            yield rows


def _votes(codes: Rows, second: int | None) -> Rows:
    """Return the votes among sorted keypoint codes: a keypoint and its closest neighbour vote for each other's images.

    The neighbour must be in another image or, if `second` is the position where a second archive starts, in the other
    archive. Codes past the first _STRETCH serve only as neighbours.
    """
    even = codes["even"].copy()
    odd = codes["odd"].copy()
    positions = codes["position"].copy()
    sides = positions if second is None else positions >= second
    # The high byte is the distance and the low byte the step to the neighbour, so one minimum keeps both.
    best = np.full(len(codes), 0xFFFF, np.uint16)
    for step in range(1, min(_NEIGHBOURS + 1, len(codes))):
        # A mirrored copy has its odd word inverted, so that word counts whichever way it is closer.
        odd_distance = np.bitwise_count(odd[:-step] ^ odd[step:])
        distance = np.bitwise_count(even[:-step] ^ even[step:]) + np.minimum(odd_distance, 64 - odd_distance)
        distance[sides[:-step] == sides[step:]] = 0xFF
        np.minimum(best[:-step], distance.astype(np.uint16) << 8 | step, out=best[:-step])
    ones = np.flatnonzero(best[:_STRETCH] >> 8 <= _REACH)
    others = ones + (best[ones] & 0xFF)
    voters = np.concatenate([ones, others])
    partners = np.concatenate([others, ones])
    votes = np.empty(len(voters), _VOTE)
    votes["one"] = positions[voters]
    votes["other"] = positions[partners]
    votes["place"] = codes["place"][voters]
    return votes


def _most_voted(votes: Rows) -> Positions:
    """Pair each image with the few that got most of its votes, and return the distinct pairs, lower position first."""
    # A pair is packed into one number, with the voting image in the high 32 bits.
    pairs = votes["one"].astype(np.uint64) << 32 | votes["other"]
    order = np.lexsort((votes["place"], pairs))
    pairs = pairs[order]
    # Each place in an image counts once for a pair, however many keypoints and rounds it voted in.
    is_new_vote = differs_from_previous(pairs) | differs_from_previous(votes["place"][order])
    pairs, counts = np.unique(pairs[is_new_vote], return_counts=True)
    has_enough = counts >= _LEAST_VOTES
    pairs = pairs[has_enough]
    pairs = pairs[np.lexsort((-counts[has_enough], pairs >> 32))]
    pairs = pairs[ranks_among_equals(pairs >> 32) < _PROPOSALS]
    rows = np.stack([pairs >> 32, pairs & 0xFFFF_FFFF], axis=1)
    return np.unique(np.sort(rows, axis=1), axis=0)
