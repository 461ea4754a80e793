"""Bringing together the samples of one shard that the user's code has put into the same split."""

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO

from nra_reader.errors import UsageError
from nra_reader.limits import MiB
from nra_writer.sample import Blob, Sample

_IN_MEMORY_BYTES = 8 * MiB
_MOST_SPLITS = 100


def grouped_by_split(samples: Iterable[Sample], shard_split: str | None) -> Iterator[Sample]:
    """Yield the samples that are in the shard's own split as they come, and then those of each other split by name.

    The index lists every stretch of samples that share a split, so alternating splits would swell it.
    """
    with ExitStack() as stack:
        spools: dict[str, IO[bytes]] = {}
        for sample in samples:
            if sample.split == shard_split or sample.split is None:
                yield sample
                continue
            if sample.split not in spools:
                if len(spools) == _MOST_SPLITS:
                    raise UsageError(f"The samples name more than {_MOST_SPLITS} splits in `__split__`. Use a field.")
                spools[sample.split] = stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES))
            # A file on disk lasts only until the next sample is asked for.
            for value in sample.fields.values():
                if type(value) is Blob:
                    value.content = value.read()
            pickle.dump(sample, spools[sample.split], pickle.HIGHEST_PROTOCOL)
        for split in sorted(spools):
            spool = spools[split]
            end = spool.tell()
            spool.seek(0)
            while spool.tell() < end:
                yield pickle.load(spool)
