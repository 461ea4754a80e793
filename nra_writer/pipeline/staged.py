"""An archive in the middle of an edit. Its layers are in their place, and no root file lists them yet."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from blake3 import blake3
from msgspec import Struct, msgpack

from nra_reader.errors import UsageError
from nra_reader.format import values
from nra_reader.format.crypto import Crypto
from nra_reader.format.head import Head, parse_head, volume_name
from nra_reader.format.records import ONE_VALUE, VALUES, Descriptor, Entry, Layer
from nra_reader.reading.archive import Archive
from nra_reader.reading.index import Index
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.reading.paged_index import PagedIndex
from nra_reader.storage import open_storage
from nra_reader.storage.members import RootAmongVolumes


class Staged(Struct, frozen=True):
    """The descriptor that the archive's next root file will have. It is all that a worker needs to read the archive."""

    # The address of the root file, beside which the volumes lie. There may be no such file yet.
    address: str
    descriptor: Descriptor
    # The name that the present root file will have among the volumes, once the edit is committed.
    root_name: str = ""

    @property
    def layers(self) -> list[Layer]:
        return self.descriptor.layers or []

    @property
    def version(self) -> str:
        """A hash of all that the archive holds."""
        return blake3(msgpack.encode(self.descriptor)).hexdigest(16)

    @contextmanager
    def opened(self, crypto: Crypto) -> Iterator[LayeredIndex]:
        """Yield the index that a reader would get if the edit were committed now."""
        with closing(RootAmongVolumes(open_storage(self.address), self.root_name)) as storage:
            # The next root file has no head yet, so that of the first layer stands in.
            yield LayeredIndex(PagedIndex(storage, head_of(self.layers[0]), crypto, descriptor=self.descriptor))


def staged_of(archive: Archive, address: str) -> Staged:
    """Return this archive as an edit starts from it. One that was never edited becomes its first layer."""
    root = root_index_of(archive)
    descriptor = root.descriptor
    if not root.head.layered:
        descriptor = descriptor_over(layer_of(root))
    return Staged(address, descriptor, volume_name(root.head.digest))


def root_index_of(archive: Archive) -> PagedIndex:
    """Return the index of the archive's root file itself. Raise if the stock tool wrote the archive."""
    index = archive.index
    if isinstance(index, LayeredIndex):
        return index.root
    if not isinstance(index, PagedIndex):
        raise UsageError(
            f"{archive.address} has no index of ours, so it cannot be edited. Give it one with `nra-pipeline pack`."
        )
    return index


def descriptor_over(layer: Layer) -> Descriptor:
    """Return the descriptor of a root whose only layer is this one."""
    own = layer.descriptor
    return Descriptor(own.contents, {}, own.naming, own.features, layers=[layer], dropped=[], earlier_roots=[])


def layer_of(index: PagedIndex) -> Layer:
    """Return the record by which a root lists this archive as a layer of samples."""
    return Layer(index.head.encode(), index.head.size, index.descriptor)


def head_of(layer: Layer) -> Head:
    head = parse_head(layer.head, layer.size, "A layer")
    assert isinstance(head, Head)
    return head


def plain_values(index: Index, entries: Sequence[Entry], *, only_shared: bool = False) -> list[dict[str, Any]]:
    """Read each sample's values that have no file of their own. No media is fetched.

    With `only_shared`, they are just those in the sample's one file of values, without any that a layer added alone.
    """
    wanted = [
        [file for file in entry.files if file.field == VALUES or (file.kind == ONE_VALUE and not only_shared)]
        for entry in entries
    ]
    chunks = iter(index.content.read([extent for files in wanted for file in files for extent in file.extents]))
    samples = []
    for files in wanted:
        sample: dict[str, Any] = {}
        for file in files:
            sample |= values.decode_values(b"".join(next(chunks) for _ in file.extents))
        samples.append(sample)
    return samples


def carried_over(shared_values: dict[str, Any]) -> dict[str, Any]:
    """Return what a row takes from the file of values that it replaces.

    A None is left out. A layer may have given that field a value since, and the row is read after that layer.
    """
    return {name: value for name, value in shared_values.items() if value is not None}
