"""This contender is a bare loop: 16 rows at a time are narrowed to 16 bits, compressed and encrypted, on one core."""

import os
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from zstandard import ZstdCompressor, ZstdDecompressor

from benchmarks.contenders import ROW_TOKENS, Place

_ROWS_A_BLOCK = 16
_KEY = bytes(range(32))


def write_tokens(rows: np.ndarray, folder: Path) -> None:
    compress = ZstdCompressor(1).compress
    cipher = AESGCM(_KEY)
    offsets = [0]
    remaining = iter(rows)
    with (folder / "blocks").open("wb") as file:
        while block := list(islice(remaining, _ROWS_A_BLOCK)):
            content = compress(np.array(block, np.uint16).tobytes())
            offsets.append(offsets[-1] + file.write(cipher.encrypt(offsets[-1].to_bytes(12), content, None)))
    np.save(folder / "offsets.npy", offsets)


def token_epochs(place: Place) -> Callable[[], Iterator[torch.Tensor]]:
    return partial(_epoch, place)


def _epoch(place: Place) -> Iterator[torch.Tensor]:
    """Yield each block as a batch, in a random order. The rows of a block are not mixed with any others."""
    decompress = ZstdDecompressor().decompress
    cipher = AESGCM(_KEY)
    blocks = list(pairwise(np.load(place.path / "offsets.npy").tolist()))
    random.Random(0).shuffle(blocks)
    file = os.open(place.path / "blocks", os.O_RDONLY)
    for start, end in blocks:
        content = decompress(cipher.decrypt(start.to_bytes(12), os.pread(file, end - start, start), None))
        yield torch.from_numpy(np.frombuffer(content, np.uint16).reshape(-1, ROW_TOKENS).astype(np.int64))
