import struct
import zlib

import pytest
from blake3 import blake3
from msgspec.structs import replace

import nra_writer
from nra_reader.format import head, stock_manifest
from tests.support.archives import flip, pack, photo, write_files, write_shards
from tests.support.commands import run, run_json


def first_extent(path, key):
    archive = nra_writer.open(path)
    return next(entry for entry in archive.entries() if entry.key == key).files[0].extents[0]


@pytest.fixture
def source(tmp_path):
    return write_files(
        tmp_path / "in", {"a.jpg": photo(1, 40), "a.txt": b"hi", "b.jpg": photo(2, 40), "c.jpg": photo(1, 40)}
    )


@pytest.fixture
def without_key(monkeypatch, tmp_path):
    return lambda: (monkeypatch.delenv("NRA_ENCRYPTION_KEY"), monkeypatch.setenv("NRA_KEY_DIR", str(tmp_path / "none")))


@pytest.mark.parametrize("mode", ["plain", "encrypted", "encrypted, without the key"])
def test_any_one_changed_byte_fails(source, tmp_path, mode, without_key):
    path = tmp_path / "a.nra"
    pack(source, path, archive={"encrypt": mode != "plain"})
    if "without" in mode:
        without_key()
    assert nra_writer.verify(path).ok
    for offset in range(path.stat().st_size):
        flip(path, offset, offset % 8)
        assert not nra_writer.verify(path).ok, offset
        flip(path, offset, offset % 8)


def test_the_command_names_every_sample_that_a_bad_block_touches(source, tmp_path):
    pack(source, tmp_path / "a.nra")
    flip(tmp_path / "a.nra", first_extent(tmp_path / "a.nra", "a").offset + 20)
    assert run_json("verify", tmp_path / "a.nra", status=1)["damaged_samples"] == ["a", "c"]
    assert "touches 2 samples:\n  a\n  c" in run("verify", tmp_path / "a.nra", status=1).stdout
    assert nra_writer.verify(tmp_path / "a.nra", "structure").ok
    assert not nra_writer.verify(tmp_path / "a.nra", "sample").ok
    archive = nra_writer.open(tmp_path / "a.nra")
    assert archive["b"]["image"] == photo(2, 40)
    with pytest.raises(nra_writer.DamagedArchiveError, match="Sample 'c' cannot be read"):
        archive.get_batch(["b", "c"])


def test_damage_in_one_volume_touches_the_samples_of_later_ones_that_share_it(tmp_path):
    write_shards(tmp_path / "in", range(2))
    pack(tmp_path / "in", tmp_path / "a.nra", archive={"volume_size": 1000})
    volume = nra_writer.open(tmp_path / "a.nra").info.volumes[0].name
    flip(tmp_path / "a.volumes" / volume, first_extent(tmp_path / "a.nra", "s000/001").offset + 20)
    result = nra_writer.verify(tmp_path / "a.nra")
    assert result.damaged_samples == ["s000/001", "s000/010", "s001/010"]
    assert volume in result.problems[0]


def test_without_the_key_it_says_what_it_could_not_check(tmp_path, without_key):
    write_shards(tmp_path / "in", range(2))
    pack(tmp_path / "in", tmp_path / "a.nra", archive={"volume_size": 1000, "opaque_names": False})
    extent, volume = first_extent(tmp_path / "a.nra", "s001/003"), nra_writer.open(tmp_path / "a.nra").info.volumes[1]
    assert "wrong key" in run("verify", tmp_path / "a.nra", status=1, env={"NRA_ENCRYPTION_KEY": "ab" * 32}).stderr
    without_key()
    assert "Not checked: Without the key, the index" in run("verify", tmp_path / "a.nra").stdout
    with pytest.raises(nra_writer.EncryptionKeyError, match="Without the key"):
        nra_writer.verify(tmp_path / "a.nra").require()
    flip(tmp_path / "a.volumes" / volume.name, extent.offset)
    assert nra_writer.verify(tmp_path / "a.nra").damaged_samples == ["s001/003.jpg"]


def test_a_digest_made_anew_without_the_key_does_not_pass(source, tmp_path):
    path = tmp_path / "a.nra"
    pack(source, path, archive={"opaque_names": False})
    content = path.read_bytes().replace(b"b.jpg", b"x.jpg")
    old = head.parse_head(content[: head.HEAD_BYTES], len(content), "")
    forged = replace(old, digest=old.digest_with([blake3(content[head.HEAD_BYTES :]).digest()]))
    path.write_bytes(forged.encode() + content[head.HEAD_BYTES :])
    assert nra_writer.verify(path).problems == ["its header fails authentication"]


def test_wiping_our_header_does_not_make_it_a_stock_archive(source, tmp_path):
    pack(source, tmp_path / "a.nra", archive={"encrypt": False})
    content = bytearray((tmp_path / "a.nra").read_bytes())
    content[6:8], content[32 : head.HEAD_BYTES] = bytes(2), bytes(head.HEAD_BYTES - 32)
    (tmp_path / "a.nra").write_bytes(content)
    with pytest.raises(nra_writer.DamagedArchiveError, match="header no longer says so"):
        nra_writer.open(tmp_path / "a.nra")


def test_a_newer_format_is_refused_by_name(source, tmp_path):
    pack(source, tmp_path / "a.nra")
    content = bytearray((tmp_path / "a.nra").read_bytes())
    struct.pack_into("<H", content, 40, 4)
    struct.pack_into("<I", content, head.HEAD_BYTES - 4, zlib.crc32(content[32 : head.HEAD_BYTES - 4]))
    (tmp_path / "a.nra").write_bytes(content)
    assert (
        "has format version 4, and this nra-pipeline reads up to 3" in run("info", tmp_path / "a.nra", status=1).stderr
    )


FAULTY_WRITERS = {
    "disagree on 'a.jpg'": ("files", lambda file: replace(file, id="other")),
    "disagree on the size": ("files", lambda file: replace(file, original_size=1)),
    "lacks a chunk": ("chunks", lambda chunk: replace(chunk, hash="0" * 64)),
    "fails its CRC": ("chunks", lambda chunk: replace(chunk, crc32=1)),
    "described in two ways": ("chunks", lambda chunk: replace(chunk, compressed_size=9)),
    "fewer bytes": ("chunks", lambda chunk: replace(chunk, inner_offset=1)),
}


@pytest.mark.parametrize("problem", FAULTY_WRITERS)
def test_a_stock_manifest_that_a_faulty_writer_got_wrong_is_never_given_the_name(
    source, tmp_path, monkeypatch, problem
):
    records, spoil = FAULTY_WRITERS[problem]
    add = stock_manifest.ManifestWriter.add

    def add_spoilt(self, chunks, files):
        lists = {"chunks": chunks, "files": files}
        add(self, **lists | {records: list(map(spoil, lists[records]))})

    monkeypatch.setattr(stock_manifest.ManifestWriter, "add", add_spoilt)
    with pytest.raises(nra_writer.DamagedArchiveError, match=problem):
        pack(source, tmp_path / "a.nra", verify=True)
    assert not (tmp_path / "a.nra").exists()
