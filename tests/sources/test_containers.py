"""Zips, tars that stand for folders, and compressed streams."""

import bz2
import gzip
import io
import lzma
import struct
import subprocess
import tarfile
import zipfile

import pytest
import zstandard

from nra_writer import SourceError
from nra_writer.sources.detection import containers
from tests.support.sources import build, picture, read, write, zipped

PHOTOS = {
    f"{split}/{name}/{n}.jpg": picture(n)
    for n, (split, name) in enumerate((split, name) for split in ("train", "val") for name in ("cat", "caf\xe9"))
}
PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


def tarred(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, member in files.items():
            (info := tarfile.TarInfo(name)).size = len(member)
            archive.addfile(info, io.BytesIO(member))
    return content.getvalue()


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(
            ("p.zip", zipped(PHOTOS, method))
            for method in (0, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
        ),
        ("P.ZIP", zipped(under("P", PHOTOS) | {"__MACOSX/P/._train": b"x"})),
        ("p.zip", zipped({name.replace("/", "\\"): content for name, content in PHOTOS.items()})),
        ("p.tar", tarred(under(".", PHOTOS))),
        *((f"p.tar.{ending}", pack(tarred(PHOTOS))) for ending, pack in PACKERS.items()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_container_gives_the_archive_of_its_folder(tmp_path, name, content):
    loose, _ = build(tmp_path / "loose.nra", write(tmp_path / "p", PHOTOS))
    packed, _ = build(tmp_path / "packed.nra", write(tmp_path, {name: content}) / name, {"run": {"workers": 1}})
    assert (list(packed), packed.splits, packed.features) == (list(loose), loose.splits, loose.features)


def test_a_zip_for_each_split_beside_a_table(tmp_path):
    files = {"train.zip": zipped({"1.jpg": picture(1)}), "test.zip": zipped({"test/2.jpg": picture(2)})}
    result = read(write(tmp_path, files | {"labels.csv": "image,label\n1.jpg,cat\n2.jpg,dog\n"}))
    found = [(one.key, one.split, one.fields["label"]) for one in result.samples.values()]
    assert found == [("train/1", "train", "cat"), ("test/2", "test", "dog")]


def overlapping():
    content = bytearray(zipped({"a.txt": "x" * 99, "b.txt": "x" * 99}))
    struct.pack_into("<I", content, content.rindex(b"PK\1\2") + 42, 0)
    return bytes(content)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.zip", zipped({"../up.txt": "x"}), "leads out"),
        ("a.zip", zipped({"/etc/a.txt": "x"}), "leads out"),
        ("a.zip", zipped({"C:\\a.txt": "x"}), "leads out"),
        ("a.tar", tarred({"a/1.jpg": b"x", "b/../../2.jpg": b"x"}), "leads out"),
        ("a.zip", zipped({"a.txt": "x", "./a.txt": "y"}), "twice"),
        ("a.zip", zipped(PHOTOS)[:-30], "cut short"),
        ("a.zip", overlapping(), "overlap"),
        ("a.zip", zipped({"a.txt": bytes(1 << 21)}), "past the limit"),
        ("a.tgz", gzip.compress(tarred({"a/1.jpg": b"x", "b/2.jpg": bytes(1 << 21)})), "past the limit"),
        ("a.zip", zipped({"a.txt": "hello"}, 0).replace(b"hello", b"jello"), "CRC"),
        ("a.tgz", gzip.compress(tarred(PHOTOS))[:-5], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_container_is_refused_by_name(tmp_path, monkeypatch, name, content, words):
    monkeypatch.setattr(containers, "_ALWAYS_ALLOWED_BYTES", 1 << 20)
    with pytest.raises(SourceError, match=rf"(?s){name}.*{words}"):
        read(write(tmp_path, {name: content}))


def test_a_zip_beside_its_unpacked_copy_is_not_read_twice(tmp_path):
    with pytest.raises(SourceError, match="both loose and in"):
        read(write(tmp_path, {"a.csv": "a\nx\n", "all.zip": zipped({"a.csv": "a\nx\n"})}))


@pytest.mark.parametrize("form", ["gnu", "pax"])
def test_a_sparse_member_keeps_its_holes(tmp_path, form):
    with (tmp_path / "1.bin").open("wb") as file:
        file.seek(100_000)
        file.write(b"middle")
        file.truncate(300_000)
    subprocess.run(["tar", "--sparse", f"--format={form}", "-cf", "a.tar", "1.bin"], cwd=tmp_path, check=True)
    assert read(tmp_path / "a.tar").rows == [{"bin": (tmp_path / "1.bin").read_bytes()}]


@pytest.mark.parametrize("ending", PACKERS)
def test_every_stream_is_read_and_a_bad_one_is_an_error(tmp_path, ending):
    first, second = (PACKERS[ending](b'{"n": %d}\n' % n * 50) for n in (1, 2))
    name = f"a.jsonl.{ending}"
    assert read(write(tmp_path, {name: first + second})).rows == [{"n": 1}] * 50 + [{"n": 2}] * 50
    for rest in (second[:-5], b"?" + second[1:]):
        with pytest.raises(SourceError, match=f"{name} is damaged"):
            read(write(tmp_path, {name: first + rest}))
