"""This module writes stats files with features, as the report does. It caches them, since features are slow."""

import json
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from blake3 import blake3

from nra_reader.format.described import Described, DescribedFile
from nra_writer.quality.duplicates.sample_stats import SampleStats, write_stats
from nra_writer.quality.duplicates.thorough.features import with_features
from nra_writer.quality.media import image_facts

SAMPLES_A_FILE = 2500


def stats_of(contents: Iterable[bytes], kind: str, folder: Path) -> tuple[list[SampleStats], list[float]]:
    """Return the stats files of `contents`, cached in `folder`, and the CPU seconds that each one's features took."""
    folder.mkdir(parents=True, exist_ok=True)
    all_stats = []
    seconds = []
    contents = iter(contents)
    while batch := list(islice(contents, SAMPLES_A_FILE)):
        digests = [blake3(content).digest(16) for content in batch]
        path = folder / f"{blake3(b''.join(digests)).hexdigest(8)}.stats"
        timing = path.with_suffix(".json")
        if not timing.exists():
            facts = [None] * len(batch)
            if kind == "image":
                facts = [image_facts(content) for content in batch]
            started = time.process_time()
            write_stats(path, map(_described, batch, digests, facts))
            timing.write_text(json.dumps(time.process_time() - started))
        all_stats.append(SampleStats(path))
        seconds.append(json.loads(timing.read_text()))
    return all_stats, seconds


def _described(content: bytes, digest: bytes, facts: dict | None) -> Described:
    kind = "image" if facts else "text"
    file = DescribedFile("data", kind, len(content), digest, facts)
    return with_features(Described(digest.hex(), None, None, [file]), lambda _: content, None)
