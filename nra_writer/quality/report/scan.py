"""One pass over an archive, which fills in the facts that its index lacks and writes temporary stats files."""

import random
import time
import warnings
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from os.path import splitext
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import zstandard
from blake3 import blake3
from msgspec import msgpack
from msgspec.structs import replace

from nra_reader.batching import batched_by_size
from nra_reader.errors import BadValue
from nra_reader.format.described import DIGEST_BYTES, Described, DescribedFile
from nra_reader.progress import OnProgress, Progress
from nra_reader.threads import map_ahead, usable_cores
from nra_writer.quality import media
from nra_writer.quality.duplicates import identity
from nra_writer.quality.duplicates.edited import comparable
from nra_writer.quality.duplicates.sample_stats import Featured, SampleStats, write_stats
from nra_writer.quality.duplicates.thorough.features import wanted_files, with_features
from nra_writer.quality.report.findings import Unreadable
from nra_writer.quality.report.statistics import Distributions
from nra_writer.sample import MEDIA_KINDS

if TYPE_CHECKING:
    from nra_reader.reading.archive import Archive

GALLERY_SIZE = 24
_SAMPLES_A_FILE = 50_000
_BATCH_SAMPLES = 256
_BATCH_BYTES = 64 << 20

# Which samples are read for the thorough search: none, only the texts, or images too.
FeatureScope = Literal["none", "text", "all"]


class Scan:
    """One pass over an archive, and what the report needs from it: stats files, counts and a gallery.

    The constructor makes the pass. With `index_only`, no sample is read. `features` says which samples are read for the
    thorough search. `rehash` picks the samples that get new digests, which do not depend on the encryption key.
    """

    def __init__(
        self,
        archive: "Archive",
        folder: Path,
        *,
        index_only: bool,
        on_progress: OnProgress,
        features: FeatureScope = "none",
        rehash: Callable[[Described], bool] | None = None,
    ) -> None:
        folder.mkdir(exist_ok=True)
        self._archive = archive
        self._folder = folder
        self._on_progress = on_progress
        self._features = features
        self._rehash = rehash
        self._label_field = archive.info.label_field
        # The position of the first sample in each stats file.
        self._starts: list[int] = []
        # How many images were read for the thorough search, and gave it nothing to go by.
        self.featureless = 0
        self.all_stats: list[SampleStats] = []
        self.distributions = Distributions()
        self.unreadable: list[Unreadable] = []
        # An even draw of positions for each kind of sample, so that a few clips show among a million photos.
        self._drawn: defaultdict[str, list[int]] = defaultdict(list)
        self._seen: Counter[str] = Counter()
        self._random = random.Random(0)
        self._sidecars = set() if archive.info.layout == "indexed" else _sidecars(archive)

        samples = self._counted_samples(index_only)
        for stretch in batched_by_size(samples, _size_of_features, _BATCH_BYTES, _SAMPLES_A_FILE):
            self._save(stretch)

    def gallery(self) -> list[int]:
        """Return the positions of the samples for the gallery, images first.

        The kinds of sample take turns to fill it, so that a rare kind is shown too.
        """
        for positions in self._drawn.values():
            self._random.shuffle(positions)
        positions_by_turn = [(turn, position) for drawn in self._drawn.values() for turn, position in enumerate(drawn)]
        shown = {position for _, position in sorted(positions_by_turn)[:GALLERY_SIZE]}
        kinds = sorted(self._drawn, key=lambda kind: (kind != "image", kind))
        return [position for kind in kinds for position in sorted(self._drawn[kind]) if position in shown]

    def recall(self, positions: Iterable[int]) -> Iterator[tuple[int, Described]]:
        """Yield each position, in rising order, with its sample's description as this scan saved it on disk."""
        by_file = groupby(sorted(positions), lambda position: bisect_right(self._starts, position) - 1)
        for number, positions_in_file in by_file:
            packed = zstandard.decompress((self._folder / f"{number}.samples").read_bytes())
            stretch = msgpack.decode(packed, type=list[Described])
            yield from ((position, stretch[position - self._starts[number]]) for position in positions_in_file)

    def _counted_samples(self, index_only: bool) -> Iterator[Described]:
        """Yield every sample's description, after counting it and entering it in the gallery's draw.

        Unless `index_only`, what the index lacks is first read from the sample's files. Progress is reported for each
        batch.
        """
        started = time.monotonic()
        done = 0
        total = self._archive.info.file_bytes
        for batch in batched_by_size(self._archive.describe(), _size_of, _BATCH_BYTES, _BATCH_SAMPLES):
            if not index_only:
                self._complete(batch, self.distributions.samples)
            for sample in batch:
                self._draw_for_gallery(sample, self.distributions.samples)
                self.distributions.add(sample)
            done += sum(map(_size_of, batch))
            self._on_progress(Progress("reading", done, total, done / (time.monotonic() - started + 1e-9)))
            yield from batch

    def _complete(self, batch: list[Described], first: int) -> None:
        """Read the samples of a batch that need new digests, facts or features, and update their descriptions in place.

        `first` is the position of the batch's first sample.
        """
        rows_to_rehash = {row for row, sample in enumerate(batch) if self._rehash and self._rehash(sample)}
        rows_for_features = {row for row, sample in enumerate(batch) if self._wants_features(sample)}
        rows_lacking_facts = {row for row, sample in enumerate(batch) if any(map(_lacks_facts, sample.files))}
        rows = sorted(rows_to_rehash | rows_for_features | rows_lacking_facts)
        if not rows:
            return
        fetched = self._archive.fetch_entries(self._archive.index.entries([first + row for row in rows]))
        contents = {row: files for row, (_, files) in zip(rows, fetched, strict=True)}
        for row in rows:
            for file, content in zip(batch[row].files, contents[row], strict=True):
                if row in rows_to_rehash:
                    file.digest = blake3(content).digest(DIGEST_BYTES)
                if _lacks_facts(file):
                    self._take_facts(batch[row].key, file, content)

        def add_features(row: int) -> None:
            read = contents[row].__getitem__
            passages_only = self._features == "text"
            batch[row] = with_features(batch[row], read, self._label_field, passages_only=passages_only)

        # Threads only help with images: OpenCV releases the interpreter's lock, and splitting words holds it.
        has_images = any(file.kind == "image" for row in rows_for_features for file in batch[row].files)
        threads = usable_cores() if has_images else 1
        # Decoding changes the warning filters, which threads would leave in disorder, so they are restored here.
        with warnings.catch_warnings(action="ignore"):
            list(map_ahead(add_features, rows_for_features, threads, ahead=_BATCH_SAMPLES))
        self.featureless += sum(map(_is_featureless_image, batch))

    def _wants_features(self, sample: Described) -> bool:
        """Return whether this scan reads the sample for the thorough search's features."""
        if self._features == "none" or sample.key in self._sidecars:
            return False
        return bool(wanted_files(sample, images=self._features == "all"))

    def _take_facts(self, sample_key: str, file: DescribedFile, content: bytes) -> None:
        """Decode an image or a clip, and add what is found to the file's facts.

        List the file as unreadable if that fails.
        """
        read_facts = media.image_facts if file.kind == "image" else media.audio_facts
        try:
            file.facts = read_facts(content) | _facts_without_fingerprint(file)
        except BadValue as error:
            self.unreadable.append(Unreadable(sample_key, file.field, str(error)))

    def _draw_for_gallery(self, sample: Described, position: int) -> None:
        """Give a sample its chance of a place in the gallery, by reservoir sampling among the samples of its kind."""
        kinds = [file.kind for file in sample.files]
        kind = "image" if "image" in kinds else min(kinds, default="")
        self._seen[kind] += 1
        if self._seen[kind] <= GALLERY_SIZE:
            self._drawn[kind].append(position)
            return
        place = int(self._random.random() * self._seen[kind])
        if place < GALLERY_SIZE:
            self._drawn[kind][place] = position

    def _save(self, stretch: list[Described]) -> None:
        """Write the stats file of some consecutive samples, and beside it their descriptions, for `recall`."""
        path = self._folder / f"{len(self.all_stats)}.stats"
        # Samples that are compared with another archive's are known by their files alone.
        compared = stretch if self._rehash else comparable(self._archive.index, stretch, are_all=False)
        write_stats(path, map(self._as_compared, compared))
        start = self._starts[-1] + self.all_stats[-1].samples if self._starts else 0
        self._starts.append(start)
        self.all_stats.append(SampleStats(path))
        # The stats file holds the features and fingerprints, and previews need neither.
        for sample in stretch:
            if isinstance(sample, Featured):
                sample.features = b""
            for file in sample.files:
                file.facts = _facts_without_fingerprint(file)
        path.with_suffix(".samples").write_bytes(zstandard.compress(msgpack.encode(stretch), 1))

    def _as_compared(self, sample: Described) -> Described:
        """Return the sample as the search for duplicates sees it: a sidecar has no files, so it matches nothing."""
        return replace(sample, files=[]) if sample.key in self._sidecars else sample


def _sidecars(archive: "Archive") -> set[str]:
    """Return the keys of the files that only describe a media file, such as `1.cls` or `1.txt` beside `1.jpg`.

    In an archive that the stock tools wrote, each file is a sample of its own, and such files repeat harmlessly.
    """
    kinds = {entry.key: entry.files[0].kind for entry in archive.entries()}
    media_names = {key for key, kind in kinds.items() if kind in MEDIA_KINDS}
    stems = media_names | {splitext(key)[0] for key in media_names}
    return {key for key in kinds.keys() - media_names if splitext(key)[0] in stems}


def _size_of(sample: Described) -> int:
    return sum(file.size for file in sample.files)


def _size_of_features(sample: Described) -> int:
    return len(sample.features) if isinstance(sample, Featured) else 0


def _is_featureless_image(sample: Described) -> bool:
    """Return whether the sample is an image that was read for the thorough search, and gave no features."""
    if not isinstance(sample, Featured) or sample.features:
        return False
    return identity.main_image(identity.identifying_files(sample.files)) is not None


def _lacks_facts(file: DescribedFile) -> bool:
    """Return whether the report must decode the file: an image with no fingerprint, or a clip with no duration."""
    if file.kind == "image":
        return identity.fingerprint_of(file) is None
    return file.kind == "audio" and "duration" not in (file.facts or ())


def _facts_without_fingerprint(file: DescribedFile) -> dict[str, object]:
    return {name: value for name, value in (file.facts or {}).items() if name != "fingerprint"}
