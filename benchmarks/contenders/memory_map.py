"""This contender is one file of 16-bit token ids, mapped into memory. It compresses, encrypts and checks nothing."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.contenders import BATCH, Place


def write_tokens(rows: np.ndarray, folder: Path) -> None:
    np.save(folder / "tokens.npy", rows.astype(np.uint16))


def token_epochs(place: Place) -> Callable[[], Iterator[torch.Tensor]]:
    rows = np.load(place.path / "tokens.npy", mmap_mode="r")
    chance = np.random.default_rng(0)

    def epoch() -> Iterator[torch.Tensor]:
        order = chance.permutation(len(rows))
        for start in range(0, len(rows), BATCH):
            yield torch.from_numpy(rows[order[start : start + BATCH]].astype(np.int64))

    return epoch
