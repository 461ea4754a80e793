"""The stack of layers that an edit adds to, and the root file that ends the edit."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Protocol

from msgspec import msgpack
from msgspec.structs import replace

from nra_reader.errors import BrokenRuleError, UsageError
from nra_reader.files import link_or_copy, sha256_of, written_aside
from nra_reader.format.crypto import Crypto
from nra_reader.format.head import LAYERED_VERSION, Head, volume_name
from nra_reader.format.records import ONE_VALUE, VALUES, Contents, Entry, Layer, Span
from nra_reader.limits import MAX_LAYERS, MAX_VOLUMES
from nra_reader.progress import OnProgress
from nra_reader.reading.archive import Archive
from nra_reader.reading.columns import Features
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.reading.opening import our_index, read_head
from nra_reader.reading.slots import SlotSet, spans_of
from nra_reader.storage import open_storage
from nra_writer.edit_record import EditRecord, record_in, with_record
from nra_writer.held_keys import hold_key
from nra_writer.manifest import Manifest
from nra_writer.manifest.source import SourceSettings
from nra_writer.pipeline.interfaces import Built, VolumeFile, VolumeStore
from nra_writer.pipeline.marks import Mark
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.planning import plan_build
from nra_writer.pipeline.rekey import manifest_of_copy
from nra_writer.pipeline.run import build_here
from nra_writer.pipeline.staged import Staged, head_of, layer_of, plain_values, root_index_of, staged_of
from nra_writer.pipeline.state.work import WorkFolder
from nra_writer.sources.base import Listing, Shard
from nra_writer.writer.output import Output
from nra_writer.writer.volume import require_few_fields, write_layered_root

# A function that runs one build.
BuildOne = Callable[[Plan, VolumeStore], Built]
# The names of new classes, for the label or by field.
NewClasses = str | Sequence[str] | Mapping[str, str | Sequence[str]]
SAMPLES_A_READ = 1024
# With an edit a day, a reader can open its version again for as long as a target keeps one by default.
_EARLIER_ROOTS_KEPT = 14


class LayerStore(VolumeStore, Protocol):
    """A folder of volumes that an edit also reads from."""

    def address(self) -> str:
        """Return the address of the root file, beside which every volume that has been committed can be read."""


class Stack:
    """An archive's layers, with those that an edit has added so far. No reader sees these until the root's commit."""

    def __init__(
        self, staged: Staged, manifest: Manifest, crypto: Crypto, store: LayerStore, work: WorkFolder, build: BuildOne
    ) -> None:
        """Start from `staged`. The layers get the name, and the `archive` and `run` sections, of `manifest`."""
        # The root and a layer's record may share objects. They are copied apart, since an edit changes only the root.
        self.descriptor = copy.deepcopy(replace(staged.descriptor, layers=None))
        self.layers = self.descriptor.layers = copy.deepcopy(list(staged.descriptor.layers or ()))
        self.contents = self.descriptor.contents
        self.record: EditRecord = record_in(self.descriptor.features)
        self.manifest = manifest
        self.crypto = crypto
        self.store = store
        self.work = work
        self.build = build
        # The files that this edit has put in the store, by name.
        self.new_files: dict[str, VolumeFile] = {}
        # The marks of the samples that were purged from the archive's target. No new value may match one.
        self.purged_marks: Sequence[Mark] = ()
        self._address = staged.address
        self._root_name = staged.root_name

    @property
    def features(self) -> Features:
        """The type of each field, and what else is declared of it."""
        declared = self.descriptor.features
        return {name: {"type": kind} | declared.get(name, {}) for name, (kind, _) in self.contents.fields.items()}

    def staged(self) -> Staged:
        """Return the archive as it stands, in a form that later steps do not change."""
        self.descriptor.features = with_record(self.descriptor.features, self.record)
        return Staged(self._address, copy.deepcopy(self.descriptor), self._root_name)

    def opened(self) -> AbstractContextManager[LayeredIndex]:
        return self.staged().opened(self.crypto)

    def add_classes(self, classes: NewClasses) -> None:
        """Add classes after those that a field has. Raise if it numbers none, or if it is unclear which is meant."""
        if not classes:
            return
        features = self.descriptor.features
        fields = [name for name, feature in features.items() if "names" in feature]
        if not fields:
            raise UsageError(f"{self.manifest.name} has no list of classes, so none can be added. Leave those out.")
        if not isinstance(classes, Mapping):
            label_field = self.descriptor.naming.label_field
            if label_field not in fields and len(fields) > 1:
                raise UsageError(
                    f"{self.manifest.name} has classes in {', '.join(fields)}. Give `new_classes` as a dict by field."
                )
            classes = {label_field if label_field in fields else fields[0]: classes}
        for field, given in classes.items():
            if field not in fields:
                raise UsageError(f"{self.manifest.name} has classes in {', '.join(fields)}, and none in {field!r}.")
            names = features[field]["names"]
            new_names = dict.fromkeys([given] if isinstance(given, str) else given)
            features[field]["names"] = [*names, *(name for name in new_names if name not in names)]

    def drop(self, positions: Sequence[int], *, may_empty: bool = False) -> None:
        """Hide the samples at these positions, which are distinct. Raise if none would be left, unless that may be."""
        if len(positions) == self.contents.totals.samples and not may_empty:
            raise UsageError(f"{self.manifest.name} would be left with no samples, so nothing was changed.")
        with self.opened() as index:
            for batch in batches_of(sorted(positions)):
                for fields in fields_with_values(index, index.entries(batch)):
                    for name in fields:
                        self.contents.add_field(name, "null", -1)
            slots = sorted([*index.dropped, *map(index.dropped.other_at, positions)])
        self.descriptor.dropped = spans_of(slots)
        self.count_samples()

    def add_samples(self, built: Built) -> Layer:
        """Add a built archive as a layer of samples, and return its record."""
        layer = self.send(built)
        self.layers.append(layer)
        for name, (kind, count) in layer.descriptor.contents.fields.items():
            self.contents.add_field(name, kind, count)
        self.count_samples()
        return layer

    def add_values(
        self, step: str, shards: list[Shard], rows: Iterable[tuple[int, list[str]]], workers: int | None = None
    ) -> Contents:
        """Build a layer of values from these shards, add it, and return what it holds.

        `rows` has the slot of each of the shards' rows, with the fields whose files it replaces. `step` names the work.
        """
        naming = self.descriptor.naming
        listing = Listing(shards, step, None, naming.label_field, naming.label_in_ids, naming.split_in_ids)
        run = replace(self.manifest.run, workers=workers or self.manifest.run.workers)
        manifest = replace(bare(self.manifest), run=run, max_rejected=0)
        plan = plan_build(manifest, self.work.edits / step, self.crypto.key, listing=listing)
        # The rows are checked against the archive's classes, which the layer need not repeat.
        plan = replace(plan, context=replace(plan.context, features=self.descriptor.features))
        try:
            layer = self.send(self.build(plan, self.store))
        except BrokenRuleError as error:
            if not error.path:
                raise
            # The writer has rejected a row, such as one that is too large for a group.
            first = json.loads(Path(error.path).read_bytes().partition(b"\n")[0])
            raise UsageError(f"Nothing was changed: {first['key']!r} cannot be stored: {first['reason']}.") from None
        self.layers.append(with_rows(layer, rows))
        return layer.descriptor.contents

    def send(self, built: Built) -> Layer:
        """Put a built archive's root file among the volumes, and return its record as a layer."""
        layer, files = send_layer(built, self.store, self.work, self.crypto)
        self.new_files |= files
        self._address = self.store.address()
        return layer

    def count_samples(self) -> None:
        """Set the numbers of samples, and the splits' stretches, from the layers and the dropped slots."""
        dropped = SlotSet(self.descriptor.dropped or [])
        self.contents.runs = []
        slot = 0
        for layer in self.layers:
            for split, length in [] if layer.slots else layer.descriptor.contents.runs:
                self.contents.add_run(split, length - dropped.count_below(slot + length) + dropped.count_below(slot))
                slot += length
        self.contents.totals.samples = slot - len(dropped)

    def keep_earlier_root(self, earlier: Staged, layered_root: tuple[bytes, int] | None) -> None:
        """Keep the root file that this edit replaces, and the last few before it, for those who are reading them.

        `layered_root` is its digest and size. Any other root file is the first layer, and stays as that.
        """
        heads = {layer.head for layer in self.layers}
        if any(layer.head not in heads for layer in earlier.layers):
            # The earlier roots list a layer that has gone.
            self.descriptor.earlier_roots = []
        elif layered_root:
            roots = [*(self.descriptor.earlier_roots or ()), layered_root]
            self.descriptor.earlier_roots = roots[-_EARLIER_ROOTS_KEPT:]

    def write_root(self, path: Path) -> list[VolumeFile]:
        """Write the root file over the layers, and return the files that it lists. Only new ones have a checksum."""
        require_few_fields(self.contents)
        with self.opened() as index:
            files = index.files()
        if len(self.layers) > MAX_LAYERS or len(files) > MAX_VOLUMES:
            raise UsageError(f"{self.manifest.name} has too many layers for another edit. Compact it first.")
        descriptor = self.staged().descriptor
        heads = list(map(head_of, self.layers))
        descriptor.manifest_hash = b""
        descriptor.volume_bytes = sum(size for _, size in files)
        descriptor.volume_manifest_bytes = sum(head.size - head.manifest_offset for head in heads)
        descriptor.volume_manifest_bytes += sum(layer.descriptor.volume_manifest_bytes for layer in self.layers)
        identity = self.crypto.identity(msgpack.encode(descriptor))
        with (
            self.work.writing(path),
            written_aside(path) as file,
            Output(file, [], self.crypto, identity, threads=1, version=LAYERED_VERSION) as output,
        ):
            write_layered_root(output, descriptor, files, heads[0].opaque_names)
        volumes = (VolumeFile(volume_name(digest), size, "") for digest, size in files)
        return [self.new_files.get(volume.name, volume) for volume in volumes]


def stack_over(
    archive: Archive, address: str, store: LayerStore, work: WorkFolder, workers: int | None, on_progress: OnProgress
) -> Stack:
    """Return a stack that starts as this archive. Its new layers are built on this machine, with like settings."""
    staged = staged_of(archive, address)
    crypto = root_index_of(archive).crypto
    hold_key(crypto.key)
    manifest = manifest_of_copy(address, archive)
    settings = replace(manifest.archive, encrypt=crypto.key is not None)
    if workers is not None and (type(workers) is not int or workers < 1):
        raise UsageError(f"`workers` is {workers!r}. Give a whole number, 1 or more.")
    run = replace(manifest.run, workers=workers)
    manifest = replace(manifest, name=archive.address.rpartition("/")[2], archive=settings, run=run)
    return Stack(staged, manifest, crypto, store, work, partial(build_here, key=crypto.key, on_progress=on_progress))


def send_layer(
    built: Built, store: LayerStore, work: WorkFolder, crypto: Crypto
) -> tuple[Layer, dict[str, VolumeFile]]:
    """Put a built archive's root file among the volumes. Return its record as a layer, and all its files by name."""
    (root,) = work.local_copies([built.root])
    with closing(open_storage(root)) as storage:
        head, _ = read_head(storage)
        assert isinstance(head, Head)
        layer = layer_of(our_index(storage, head, crypto))
    name = volume_name(head.digest)
    # A store may take the file away, and a killed edit resumes from it.
    second_name = root.with_suffix(".sent")
    link_or_copy(root, second_name)
    store.upload(name, second_name)
    store.commit({name: second_name})
    second_name.unlink(missing_ok=True)
    files = [*built.volumes, VolumeFile(name, head.size, sha256_of(root))]
    return layer, {file.name: file for file in files}


def bare(manifest: Manifest) -> Manifest:
    """Return a manifest with only this one's name and its `archive` and `run` sections. It drops no duplicates."""
    return Manifest(
        name=manifest.name,
        source=SourceSettings(),
        archive=replace(manifest.settled_archive, drop_duplicates="none"),
        run=manifest.run,
    )


def with_rows(layer: Layer, rows: Iterable[tuple[int, list[str]]]) -> Layer:
    """Return the record of a layer of values, given each row's slot and the fields that it replaces, in order."""
    field_sets: dict[tuple[str, ...], int] = {}
    slots: list[Span] = []
    replaced = []
    for fields, stretch in groupby(rows, key=lambda row: tuple(row[1])):
        spans = spans_of(slot for slot, _ in stretch)
        slots += spans
        replaced += [field_sets.setdefault(fields, len(field_sets))] * len(spans)
    return replace(layer, slots=slots, replaced=replaced, field_sets=list(map(list, field_sets)))


def batches_of(positions: Sequence[int]) -> Iterator[Sequence[int]]:
    return (positions[start : start + SAMPLES_A_READ] for start in range(0, len(positions), SAMPLES_A_READ))


def fields_with_values(index: LayeredIndex, entries: Sequence[Entry]) -> Iterator[set[str]]:
    """Yield, for each entry, the fields for which its sample has a value other than None. No media is fetched."""
    for entry, values in zip(entries, plain_values(index, entries), strict=True):
        fields = {name for name, value in values.items() if value is not None}
        fields.update(file.field for file in entry.files if file.field != VALUES and file.kind != ONE_VALUE)
        if index.label_field and entry.label is not None:
            fields.add(index.label_field)
        yield fields
