"""A text as the hashes of its words, without case, spacing or punctuation, and what two texts have in common."""

import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from nra_reader.format import values
from nra_reader.format.described import DescribedFile
from nra_reader.format.records import KEY_FIELD, VALUES
from nra_reader.text import decode_text
from nra_writer.quality.duplicates.stats_table import Mask

# A 0 ends each passage, which is a file's text or one value of a row.
Words = NDArray[np.uint32]
Shingles = NDArray[np.uint64]

# Shorter texts recur by chance, so only their exact copies count.
LEAST_WORDS = 8
# A shingle is this many consecutive words.
SHINGLE = 3
DIGEST_SIZE = 8

# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no space between words, so each character counts as one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# To `re`, the vowel signs of Indian scripts are no letters.
WORD = re.compile(f"[{_UNSPACED}]|(?:[^\\W{_UNSPACED}]+|[\u0900-\u0963\u0966-\u0dff]+)+")
# A long text is taken a piece at a time.
_PIECE = re.compile(r".{1,262144}\S{0,256}", re.DOTALL)
_ODD = np.uint64(0x9E3779B97F4A7C15)


def text_features(files: Iterable[tuple[DescribedFile, bytes]], label_field: str | None) -> bytes:
    """Return the features of a sample's text files, or empty bytes if they have too few words.

    The features are a digest of the text without its case and spacing, and then a 4-byte hash of each word. A word's
    hash is never 0, because a 0 ends each passage.
    """
    digest = blake3()
    hashes = []
    word_count = 0
    for file, content in sorted(files, key=lambda pair: pair[0].field):
        for passage in _passages(file, content, label_field):
            for piece in _PIECE.finditer(passage):
                folded = unicodedata.normalize("NFKC", piece[0]).casefold()
                digest.update("".join(folded.split()).encode(errors="replace"))
                words = WORD.findall(folded)
                word_count += len(words)
                checksums = np.fromiter(map(zlib.crc32, map(str.encode, words)), "<u4", len(words))
                hashes.append((checksums | 1).tobytes())
            digest.update(b" ")
            hashes.append(bytes(4))
    return digest.digest(DIGEST_SIZE) + b"".join(hashes) if word_count >= LEAST_WORDS else b""


def words_in(features: bytes) -> Words:
    """Return the word hashes in a text's features, which follow its digest."""
    return np.frombuffer(features, "<u4", offset=DIGEST_SIZE)


def _passages(file: DescribedFile, content: bytes, label_field: str | None) -> Iterator[str]:
    """Yield the passages of a file: each value in a JSON file or a row, or else the file's whole text.

    A row's label and key are left out, and a binary file with a NUL byte gives nothing.
    """
    if file.kind == "json":
        try:
            value = values.decode_values(content) if file.field == VALUES else values.decode_json(content)
        except (ValueError, RecursionError):
            # A build without checks stores JSON that does not parse. It is still text.
            pass
        else:
            if file.field == VALUES:
                value = {name: cell for name, cell in value.items() if name not in (label_field, KEY_FIELD)}
            yield from _leaves(value)
            return
    if file.kind != "binary" or b"\0" not in content:
        yield decode_text(content, errors="replace")


def _leaves(value: Any) -> Iterator[str]:
    """Yield each value within nested lists and dicts as text, in a fixed order. Bytes and arrays give their hash.

    Numbers count too, or rows that share a description and differ in their measurements would match.
    """
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            waiting += [value[name] for name in sorted(value, key=str, reverse=True)]
        elif isinstance(value, list | tuple):
            waiting += reversed(value)
        elif isinstance(value, bytes):
            yield blake3(value).hexdigest()
        elif isinstance(value, np.ndarray):
            yield blake3(value.tobytes()).hexdigest()
        elif value is not None:
            yield str(value)


def shingles(words: Words, length: int = SHINGLE) -> Shingles:
    """Return, for each word, a hash of the `length` words that start with it, or 0 where its passage ends sooner."""
    padded = np.concatenate([words, np.zeros(length, np.uint32)]).astype(np.uint64)
    hashes = np.zeros(len(words), np.uint64)
    is_whole = np.ones(len(words), bool)
    for step in range(length):
        following = padded[step : step + len(words)]
        hashes = mixed(hashes + following)
        is_whole &= following != 0
    hashes[~is_whole] = 0
    return hashes


def mixed(hashes: Shingles) -> Shingles:
    """Scramble the bits of each 64-bit hash, so that adding another value and mixing again depends on the order."""
    hashes = hashes * _ODD
    return np.asarray(hashes ^ hashes >> 32)


def among(hashes: Shingles, ordered: Shingles) -> Mask:
    """Return a mask of the hashes that are in the sorted array `ordered`. The hash 0, which is no shingle, never is."""
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return np.asarray((ordered.take(ordered.searchsorted(hashes), mode="clip") == hashes) & (hashes != 0))


def shared_part(words: Words, others: Words, boilerplate: Shingles) -> float:
    """Return the share of a text's words that lie in a shingle which the other text has too.

    Words of boilerplate are not counted, and a text with too few other words gives 0.
    """
    hashes = shingles(words)
    is_counted = (words != 0) & ~_covered(among(hashes, boilerplate))
    if np.count_nonzero(is_counted) < LEAST_WORDS:
        return 0
    return float(_covered(among(hashes, np.sort(shingles(others))))[is_counted].mean())


def _covered(starts: Mask) -> Mask:
    """Return a mask of the words that lie within a shingle, given a mask of the words at which those shingles start."""
    covered = starts.copy()
    for step in range(1, SHINGLE):
        covered[step:] |= starts[:-step]
    return covered
