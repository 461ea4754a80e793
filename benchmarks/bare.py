"""Bare loops do only the libraries' work, shared evenly between one process a core, and so show the limits.

    python -m benchmarks.bare decode PHOTOS
    python -m benchmarks.bare tokenize TOKENIZER TEXT
    python -m benchmarks.bare seal PHOTOS|FILE BLOCKS
    python -m benchmarks.bare check BLOCKS
    python -m benchmarks.bare extract BLOCKS FILE

Each process seals into a file of its own, and there is no index, no deduplication and no second hash.
"""

import io
import os
import struct
import sys
from collections.abc import Callable, Iterator
from itertools import islice

from benchmarks.contenders.loose import read
from benchmarks.contenders.writing import labelled_photos

CORES = len(os.sched_getaffinity(0))
_KEY = bytes(range(32))
_CHUNK_BYTES = 1 << 20
# Our writer uses these zstd levels for photos and for weights.
_PHOTO_LEVEL = -1
_WEIGHTS_LEVEL = 1
# A block's header holds the content's offset in the source, the stored size and the hash.
_HEADER = struct.Struct("<QI32s")
_NONCE_BYTES = 12


def decode(source: str) -> None:
    """Decode and fingerprint every photo under `source`."""
    from PIL import Image

    from nra_reader.media.image_check import DRAFT_SIZE
    from nra_writer.quality.duplicates.fingerprint import fingerprint

    photos = labelled_photos(source)

    def work(core: int) -> None:
        for path, _ in photos[core::CORES]:
            image = Image.open(io.BytesIO(read(path)))
            image.draft(None, DRAFT_SIZE)
            fingerprint(image)

    _on_every_core(work)


def tokenize(tokenizer_file: str, source: str) -> None:
    """Turn every line of a text file into its token ids, by the library's fastest call."""
    from tokenizers import Tokenizer

    # The library's own threads take more CPU for the same work than a process for each core does.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = Tokenizer.from_file(tokenizer_file)

    def work(core: int) -> None:
        with open(source, encoding="utf-8") as file:
            for line in islice(file, core, None, CORES):
                len(tokenizer.encode_batch_fast([line[:-1]], add_special_tokens=False)[0].ids)

    _on_every_core(work)


def seal(source: str, blocks: str) -> None:
    """Hash, compress and encrypt a folder's photos, or one file's chunks, into the new folder `blocks`."""
    from blake3 import blake3
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from zstandard import ZstdCompressor

    photos = labelled_photos(source)
    level = _PHOTO_LEVEL if photos else _WEIGHTS_LEVEL
    compress = ZstdCompressor(level).compress
    cipher = AESGCM(_KEY)
    os.mkdir(blocks)

    def contents(core: int) -> Iterator[tuple[int, bytes]]:
        if photos:
            return ((0, read(path)) for path, _ in photos[core::CORES])
        file = os.open(source, os.O_RDONLY)
        offsets = range(0, os.path.getsize(source), _CHUNK_BYTES)[core::CORES]
        return ((offset, os.pread(file, _CHUNK_BYTES, offset)) for offset in offsets)

    def work(core: int) -> None:
        with open(f"{blocks}/{core}", "wb") as file:
            for offset, content in contents(core):
                digest = blake3(content, key=_KEY).digest()
                stored = cipher.encrypt(digest[:_NONCE_BYTES], compress(content), None)
                file.write(_HEADER.pack(offset, len(stored), digest))
                file.write(stored)

    _on_every_core(work)


def check(blocks: str) -> None:
    """Unseal every block and compare its hash with the stored one."""
    from blake3 import blake3

    def compare(offset: int, digest: bytes, content: bytes) -> None:
        if blake3(content, key=_KEY).digest() != digest:
            raise ValueError(f"{blocks} holds a wrong block")

    _unseal(blocks, compare)


def extract(blocks: str, output: str) -> None:
    """Unseal the blocks into the file `output`. Like our `extract`, it relies on the cipher's tag and does not hash."""
    file = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    _unseal(blocks, lambda offset, digest, content: os.pwrite(file, content, offset))


def _unseal(blocks: str, use: Callable[[int, bytes, bytes], object]) -> None:
    """Decrypt and decompress every block, and call `use` with its offset, its hash and its content."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from zstandard import ZstdDecompressor

    decompress = ZstdDecompressor().decompress
    cipher = AESGCM(_KEY)

    def work(core: int) -> None:
        with open(f"{blocks}/{core}", "rb") as file:
            while header := file.read(_HEADER.size):
                offset, size, digest = _HEADER.unpack(header)
                use(offset, digest, decompress(cipher.decrypt(digest[:_NONCE_BYTES], file.read(size), None)))

    _on_every_core(work)


def _on_every_core(work: Callable[[int], None]) -> None:
    """Call `work` with each core's number in a forked process, and exit with status 1 if any of them fails."""
    for core in range(CORES):
        if not os.fork():
            work(core)
            os._exit(0)
    statuses = [os.wait()[1] for _ in range(CORES)]
    if any(statuses):
        sys.exit(1)


if __name__ == "__main__":
    commands = {"decode": decode, "tokenize": tokenize, "seal": seal, "check": check, "extract": extract}
    commands[sys.argv[1]](*sys.argv[2:])
