"""The parsers that this project wrote, each as a function of bytes. Only an NraError may come out of one."""

import io
import struct
import tempfile
import warnings
import zlib
from contextlib import closing, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
from blake3 import blake3
from msgspec import msgpack
from msgspec.structs import replace
from safetensors.numpy import save

import nra_writer
from nra_reader.format import head, pages
from nra_reader.format import stock_manifest as manifests
from nra_reader.reading.content import Content, HeldExtent
from nra_writer.manifest import Manifest, document
from nra_writer.manifest.load import shipped_folder
from nra_writer.publish.catalogue import schema as catalogue
from nra_writer.sources import list_source, read_shard
from nra_writer.sources.discovery.path_patterns import PathPattern
from nra_writer.sources.download import fetch
from tests.support.archives import manifest_for, stock_archive_of, write_tar
from tests.support.archives import stock_archive as raw_stock_archive
from tests.support.sources import zipped

FIXTURES = Path(__file__).parents[1] / "fixtures"
TABLES = ["descriptor", "entries", "facts", "names", "rejects", "volumes"]
# Plain ones, so that a changed page can be given a valid seal.
INDEXED = [FIXTURES / "format-1/plain.nra", FIXTURES / "format-1/plain-volumes.nra"]


@cache
def scratch():
    return tempfile.TemporaryDirectory()


def written(name, content):
    path = Path(scratch().name, name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


def use(path):
    """Everything that a reader can do, each to its own end."""
    with suppress(nra_writer.NraError):
        nra_writer.verify(path)
    with (
        suppress(nra_writer.NraError),
        warnings.catch_warnings(action="ignore"),
        closing(nra_writer.open(path)) as data,
    ):
        for attempt in (
            lambda: data.info,
            lambda: list(islice(data, 200)),
            lambda: data.get_batch(range(min(len(data), 200))),
            lambda: [data.read_file(name) for name in data.file_ids()[:3]],
            lambda: data["s000/001"],
            lambda: list(islice(data.describe(), 200)),
            lambda: list(data.rejects()),
            lambda: dict(data.tensors),
        ):
            # A name that is not there is a KeyError, as in any mapping.
            try:
                attempt()
            except nra_writer.NraError:
                pass
            except KeyError as error:
                if " has no " not in str(error):
                    raise


def header(data):
    """With a valid CRC and tag, so that the fields behind them are reached."""
    content = INDEXED[0].read_bytes()
    start = bytearray(data[: head.HEAD_BYTES].ljust(head.HEAD_BYTES, b"\0"))
    start[-20:-4] = blake3(start[:-20]).digest(16)
    struct.pack_into("<I", start, head.HEAD_BYTES - 4, zlib.crc32(start[32:-4]))
    use(written("header.nra", start + content[head.HEAD_BYTES :]))


def stock_archive(data):
    use(written("stock.nra", data))


def stock_manifest(data):
    """In a file of ours, where it is compared with the index."""
    with mock.patch.object(manifests, "parse_manifest", lambda _, parse=manifests.parse_manifest: parse(data)):
        use(INDEXED[0])


def index(data):
    """The first byte picks an archive and a table, and the rest is what that table's first page unpacks to."""
    path, table = INDEXED[data[0] % 2 if data else 0], TABLES[data[0] // 2 % len(TABLES) if data else 0]

    def open_page(sealed, crypto, identity, name, number, real=pages.open_page):
        return data[1:] if (name, number) == (table, 0) else real(sealed, crypto, identity, name, number)

    with mock.patch.object(pages, "open_page", open_page):
        use(path)


def grouped_rows(data):
    """The first byte picks a page of the table of groups, or the groups themselves, and the rest is what that holds."""
    which = data[0] % 4 if data else 0

    def open_page(sealed, crypto, identity, name, number, real=pages.open_page):
        return data[1:] if (name, number) == ("groups", which) else real(sealed, crypto, identity, name, number)

    def read(content, extents, real=Content.read):
        blocks = real(content, extents)
        if which < 3 or type(extents[0] if extents else None) is HeldExtent:
            return blocks
        return [(data[1:] + b"\n") * block.count(b"\n") for block in blocks]

    with mock.patch.object(pages, "open_page", open_page), mock.patch.object(Content, "read", read):
        use(FIXTURES / "format-2/grouped-plain.nra")


def grouped_arrays(data):
    """The input is what each group of arrays unpacks to."""

    def open_blocks(content, extents):
        return [data.ljust(extent.size, b"\0") for extent in extents]

    with mock.patch.object(Content, "open_blocks", open_blocks):
        use(FIXTURES / "format-3/arrays-plain.nra")


def weights(data):
    use(written("weights.nra", stock_archive_of([("model.safetensors", data)])))


def manifest(data):
    with suppress(nra_writer.NraError):
        document.convert(document.parse_document(data, "fuzz"), Manifest, "fuzz")


def published_catalogue(data):
    with suppress(nra_writer.NraError):
        catalogue.parse(data)


def read_all(name, data, **source):
    settings = replace(manifest_for(written(name, data)).source, **source)
    with suppress(nra_writer.NraError):
        for shard in list_source(settings).shards:
            local = {one.address: Path(scratch().name, "unpacked") for one in shard.downloads}
            for download in shard.downloads:
                fetch(download, local[download.address])
            list(read_shard(shard, settings, local))


def tar(data):
    read_all("shard.tar", data)


def zip_file(data):
    read_all("folder.zip", data)


def json_table(data):
    read_all("rows.json", data)


def csv_table(data):
    read_all("rows.csv", data)


def nested_json(data):
    read_all("nested.json", data, records="data.parts.rows")


def xml_table(data):
    read_all("rows.xml", data, kind="table")


def text_blocks(data):
    read_all("blocks.conllu", data)


def list_of_labels(data):
    """Beside the photos that it may name, so that its columns are detected and joined."""
    for name in ("a1.jpg", "b2.jpg"):
        written(f"listed/{name}", b"photo")
    settings = manifest_for(written("listed/labels.txt", data).parent).source
    with suppress(nra_writer.NraError):
        list_source(settings)


def npy_array(data):
    read_all("rows.npy", data, kind="arrays")


def npz_arrays(data):
    read_all("rows.npz", data, kind="arrays")


def idx_array(data):
    read_all("train-images-idx3-ubyte", data)


def path_pattern(data):
    pattern, _, name = data.decode(errors="replace").partition("\n")
    with suppress(nra_writer.NraError):
        PathPattern(pattern).match(name[:24])


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def real_pages():
    found = {}

    def open_page(sealed, crypto, identity, name, number, real=pages.open_page):
        page = real(sealed, crypto, identity, name, number)
        found.setdefault(2 * TABLES.index(name) + which, page)
        return page

    for which, path in enumerate(INDEXED):  # noqa: B007
        with mock.patch.object(pages, "open_page", open_page):
            use(path)
    return [bytes([choice]) + page for choice, page in found.items()]


def real_manifest():
    content = INDEXED[0].read_bytes()
    return content[struct.unpack_from("<Q", content, 8)[0] :]


def real_group_of_arrays():
    with nra_writer.open(FIXTURES / "format-3/arrays-plain.nra") as archive:
        return archive.read_file(archive.file_ids()[0])


SEEDS = {
    header: lambda: [path.read_bytes()[: head.HEAD_BYTES] for path in INDEXED],
    stock_archive: lambda: [
        stock_archive_of([("train/a.txt", b"one"), ("b.jpg", b"two")]),
        raw_stock_archive(b"one", ["2.0.0", ["x", 1], [], [["a", 32, 0, 3, 3, zlib.crc32(b"one"), "None", []]]]),
        raw_stock_archive(b"", b'{"version":"1","summary":{"name":"x","total_files":0},"spaces":[],"files":[]}'),
    ],
    stock_manifest: lambda: [real_manifest()],
    index: real_pages,
    grouped_rows: lambda: [
        b"\0" + msgpack.encode([[99, 2, "train/", "00000", 0, 100], [99, 2, "test/", "00000", 0, 100]]),
        b"\1" + msgpack.encode([[80, 19], [[0, 2], [1, 97]], [[0, "a"]]]),
        b'\3{"__key__":"k","label":1,"text":"x"}',
        b'\3{"$map":[["$a",{"$array":["<u2",[1],[7]]}],["label",null]]}',
    ],
    grouped_arrays: lambda: [real_group_of_arrays()],
    weights: lambda: [save({"a": np.ones((2, 3), "float32"), "b": np.zeros(2, "int8")})],
    manifest: lambda: [path.read_bytes() for path in shipped_folder().glob("*.yaml")],
    published_catalogue: lambda: [(FIXTURES / "catalogue/version-1.json").read_bytes()],
    tar: lambda: [write_tar(Path(scratch().name, "seed.tar"), {"a.txt": b"x", "a.cls": b"1"}).read_bytes()[:3072]],
    zip_file: lambda: [zipped({"cat/1.txt": "x" * 50, "dog/2.txt": "y"}), zipped({"rows.csv": "a,b\nx,1\n"})],
    json_table: lambda: [
        b'[{"a": 1}, {"a": [2.5, "\\u00e9"]}]',
        b'{"v": 1, "d": {"rows": [{"a": 1}]}}',
        b'{"a": 1}\n{"a": 2}',
    ],
    csv_table: lambda: [b'Title\n\nname;split\r\n"x\ny";train\r\nz;test\r\n', b'a\tb\n"x\t1\ny\t2\n'],
    nested_json: lambda: [b'{"data": [{"t": 1, "parts": [{"t": 2, "rows": [{"a": 1}, 2]}]}]}'],
    xml_table: lambda: [b'<?xml version="1.0" encoding="latin-1"?><a><i f="1"><b>x</b></i><i f="2"><b l="1"/></i></a>'],
    text_blocks: lambda: [b"-DOCSTART-\n\n# one\n1\ta\n\n\n1\tb\r\n"],
    list_of_labels: lambda: [b"2\nsize\na1.jpg 1\nb2.jpg 2\n", b"a1.jpg#0\tsome words\nb2.jpg#1\tmore\n"],
    npy_array: lambda: [saved(np.save, np.ones((3, 2), "int16")), saved(np.save, np.zeros(2, "i1,f4"))],
    npz_arrays: lambda: [saved(np.savez, x=np.ones((2, 2), "uint8"), y=np.arange(2))],
    idx_array: lambda: [struct.pack(">4I", 0x803, 2, 2, 2) + bytes(8)],
    path_pattern: lambda: [b"{split}/{label:*/*}/[ab]{id}_{x,y}.*\ntrain/a/b/a1_x.jpg"],
}
TARGETS = {target.__name__: target for target in SEEDS}
