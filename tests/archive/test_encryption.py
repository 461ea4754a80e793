"""Keys, nonces, and what an encrypted archive hides."""

import stat

import pytest
from blake3 import blake3

import nra_writer
from nra_reader.format import blocks
from nra_reader.format.keys import Key, key_folder, load_key, make_key, writing_key
from tests.conftest import TEST_KEY
from tests.support.archives import files_of, pack, photo, samples_of, stock_manifest, write_files, write_shards
from tests.support.commands import run, run_json

FINGERPRINT = Key(bytes.fromhex(TEST_KEY)).fingerprint


@pytest.fixture
def no_key(monkeypatch, tmp_path):
    monkeypatch.delenv("NRA_ENCRYPTION_KEY")
    monkeypatch.setenv("NRA_KEY_DIR", str(tmp_path / "keys"))


@pytest.fixture
def source(tmp_path):
    return write_files(
        tmp_path / "in", {"cat/1.jpg": photo(1), "dog/2.jpg": photo(2), "dog/2.txt": str(list(range(999))).encode()}
    )


def stored_blocks(path):
    content = path.read_bytes()
    return [content[chunk[1] : chunk[1] + chunk[2]] for chunk in stock_manifest(content)[2]]


def test_two_archives_share_a_nonce_only_where_the_whole_block_is_the_same(source, tmp_path, monkeypatch):
    pack(source, tmp_path / "a.nra")
    # The same content through another compressor, beside other content.
    monkeypatch.setattr(blocks, "LEVEL_FOR_TEXT", -1)
    pack(write_files(source, {"cat/3.jpg": photo(3)}), tmp_path / "b.nra")
    first, second = ({block[:12]: block for block in stored_blocks(tmp_path / name)} for name in ("a.nra", "b.nra"))
    shared = first.keys() & second.keys()
    assert (len(first), len(second), len(shared)) == (3, 4, 2)
    assert all(first[nonce] == second[nonce] for nonce in shared)


def test_chunk_hashes_are_keyed(source, tmp_path):
    pack(source, tmp_path / "secret.nra")
    pack(source, tmp_path / "plain.nra", archive={"encrypt": False})
    known = blake3(photo(1)).hexdigest().encode()
    assert known in (tmp_path / "plain.nra").read_bytes()
    assert known not in (tmp_path / "secret.nra").read_bytes()


@pytest.mark.parametrize("opaque", [False, True])
def test_opaque_names_hide_names_and_labels_from_all_but_our_reader(tmp_path, opaque, stock):
    files = {"MARKER-label/MARKER-name.jpg": photo(1), "MARKER-label/MARKER-name.txt": b"MARKER", "b/c.jpg": photo(2)}
    pack(write_files(tmp_path / "in", files), tmp_path / "a.nra", archive={"opaque_names": opaque})
    assert (b"MARKER" in (tmp_path / "a.nra").read_bytes()) != opaque
    ours, theirs = nra_writer.open(tmp_path / "a.nra"), stock.BetaArchive(str(tmp_path / "a.nra"))
    assert {name: ours.read_file(name) for name in ours.file_ids()} == files
    assert sorted(bytes(theirs.read_file(name)) for name in theirs.file_ids()) == sorted(files.values())


def test_a_wrong_or_missing_key_gets_the_fingerprint_that_is_needed(source, tmp_path):
    pack(source, tmp_path / "a.nra")
    for key, found in (("ab" * 32, "the wrong key was found"), (None, "no key was found")):
        error = run("ls", tmp_path / "a.nra", status=1, env={"NRA_ENCRYPTION_KEY": key, "NRA_KEY_DIR": tmp_path}).stderr
        assert f"a.nra needs the key with fingerprint {FINGERPRINT}, and {found}" in error


def test_a_reader_picks_its_key_from_the_folder(source, tmp_path, no_key, monkeypatch):
    for name in ("default", "project"):
        make_key(key_folder() / f"{name}.key")
    (key_folder() / "broken.key").write_text("nonsense")
    pack(source, tmp_path / "a.nra", archive={"key": "project"})
    monkeypatch.setenv("NRA_ENCRYPTION_KEY", "malformed")
    assert nra_writer.open(tmp_path / "a.nra").info.key_fingerprint == load_key("project").fingerprint


def test_the_order_in_which_a_writer_looks_for_a_key(tmp_path, no_key, monkeypatch):
    said = []
    with pytest.raises(nra_writer.EncryptionKeyError, match="nra-pipeline keygen"):
        writing_key(None, may_create=False)
    default = writing_key(None, may_create=True, announce=said.append)
    assert str(key_folder() / "default.key") in said[0]
    assert stat.S_IMODE((key_folder() / "default.key").stat().st_mode) == 0o600
    assert writing_key(None, may_create=False).secret == default.secret
    in_file, named = make_key(tmp_path / "file.key"), make_key(key_folder() / "named.key")
    monkeypatch.setenv("NRA_KEY_FILE", str(tmp_path / "file.key"))
    assert writing_key(None, may_create=False).secret == in_file.secret
    monkeypatch.setenv("NRA_ENCRYPTION_KEY", TEST_KEY)
    assert writing_key(None, may_create=False).fingerprint == FINGERPRINT
    assert writing_key("named", may_create=False).secret == named.secret


@pytest.mark.parametrize(
    "saved",
    [
        f"{TEST_KEY.upper()}\r\n".encode("utf-16"),
        f"\ufeff  {TEST_KEY} \n\n".encode(),
        f'# ours\nexport NRA_ENCRYPTION_KEY="{TEST_KEY}"'.encode(),
    ],
    ids=["windows", "padded", "shell"],
)
def test_a_key_file_as_people_save_it(tmp_path, saved):
    (tmp_path / "my.key").write_bytes(saved)
    assert load_key(tmp_path / "my.key").fingerprint == FINGERPRINT


def test_no_message_or_text_form_holds_a_key(monkeypatch):
    assert TEST_KEY not in repr(load_key(TEST_KEY))
    monkeypatch.setenv("NRA_ENCRYPTION_KEY", TEST_KEY[:-1])
    for attempt in (lambda: writing_key(None, may_create=True), lambda: load_key(f"'0x{TEST_KEY[:-1]}'")):
        with pytest.raises(nra_writer.EncryptionKeyError, match="64 hex digits") as error:
            attempt()
        assert TEST_KEY[:16] not in str(error.value)


def test_keygen_never_overwrites(no_key):
    made = run_json("keygen")
    before = (key_folder() / "default.key").read_text()
    assert made == {"path": str(key_folder() / "default.key"), "fingerprint": load_key("default").fingerprint}
    assert "exists" in run("keygen", status=1).stderr
    assert [path.read_text() for path in key_folder().iterdir()] == [before]


def test_a_key_given_to_pack_reaches_its_workers(source, tmp_path, no_key):
    nra_writer.pack(source, tmp_path / "a.nra", key=b"k" * 32, check="none", workers=2, verify=True)
    assert len(nra_writer.open(tmp_path / "a.nra", key=b"k" * 32)) == 2
    assert not key_folder().exists()


def test_require_encrypted_refuses_a_plain_archive(source, tmp_path):
    pack(source, tmp_path / "a.nra", archive={"encrypt": False})
    with pytest.raises(nra_writer.ArchiveError, match="is not encrypted"):
        nra_writer.open(tmp_path / "a.nra", require_encrypted=True)


def test_rekey_keeps_everything_but_the_key(made_data, tmp_path, monkeypatch):
    monkeypatch.setenv("NRA_KEY_DIR", str(tmp_path / "keys"))
    files = {
        f"{path.parent.name}/{path.name}": path.read_bytes()
        for path in sorted(made_data.glob("food101/train/b*/*"))[::40]
    }
    source = write_files(tmp_path / "in", files | {"baklava/bad.jpg": photo(0)})
    pack(source, tmp_path / "old.nra", normalize={}, archive={"opaque_names": True})
    run("rekey", tmp_path / "old.nra", "-o", tmp_path / "new.nra")
    old, new = nra_writer.open(tmp_path / "old.nra"), nra_writer.open(tmp_path / "new.nra")
    assert (list(new), new.features, new.file_ids()) == (list(old), old.features, old.file_ids())
    assert [one.files[0].facts for one in new.describe()] == [one.files[0].facts for one in old.describe()]
    assert [reject[0] for reject in new.rejects()] == ["baklava/bad"]
    assert new.info.opaque_names
    with pytest.raises(nra_writer.EncryptionKeyError, match="wrong key"):
        nra_writer.open(tmp_path / "new.nra", key=TEST_KEY)
    (made,) = key_folder().iterdir()
    assert (
        "has that key already"
        in run("rekey", tmp_path / "new.nra", "-o", tmp_path / "x.nra", "--new-key", made, status=2).stderr
    )


ODD_SOURCES = {
    "a label that is the only value": ({"1.jpg": photo(1), "metadata.csv": b"file_name,label\n1.jpg,cat\n"}, {}),
    "keys from a column": ({"train.jsonl": b'{"id": "a", "x": 1, "label": "b"}\n'}, {"key": "id"}),
    "a NUL in text, and a repeat": ({"rows.jsonl": b'{"text": "a\\u0000b"}\n' * 2}, {}),
}


@pytest.mark.parametrize("name", ODD_SOURCES)
def test_rekey_changes_no_id_label_value_or_count(tmp_path, name):
    def facts(path):
        with nra_writer.open(path) as data:
            return list(data), data.file_ids(), [entry.label for entry in data.entries()], data.info.dropped

    files, keys = ODD_SOURCES[name]
    pack(
        write_files(tmp_path / "in", files),
        tmp_path / "a.nra",
        source_keys=keys,
        archive={"drop_duplicates": "samples"},
    )
    run("rekey", tmp_path / "a.nra", "-o", tmp_path / "b.nra")
    assert facts(tmp_path / "b.nra") == facts(tmp_path / "a.nra")


def test_each_rekey_makes_another_key(source, tmp_path):
    pack(source, tmp_path / "a.nra")
    fingerprints = set()
    for _ in range(2):
        run("rekey", tmp_path / "a.nra", "-o", tmp_path / "b.nra")
        fingerprints.add(nra_writer.open(tmp_path / "b.nra").info.key_fingerprint)
    assert len(fingerprints) == 2


def test_hashes_in_the_stock_manifest_cannot_be_changed_without_the_key(source, tmp_path):
    pack(source, tmp_path / "a.nra")
    content = (tmp_path / "a.nra").read_bytes()
    first, second = (chunk[0].encode() for chunk in stock_manifest(content)[2][:2])
    (tmp_path / "a.nra").write_bytes(content.replace(first, second))
    with pytest.raises(nra_writer.DamagedArchiveError, match="not the one that the index was written with"):
        list(nra_writer.open(tmp_path / "a.nra").describe())


@pytest.mark.parametrize(("options", "volumes"), [((), 5), (("--volume-size", "8GB"), 0)])
def test_rekey_of_several_volumes_in_place(tmp_path, options, volumes):
    expected = write_shards(tmp_path / "in", range(4))
    pack(tmp_path / "in", tmp_path / "a.nra", archive={"volume_size": 30_000})
    old_files = files_of(tmp_path / "a.nra")
    key = make_key(tmp_path / "new.key")
    run("rekey", tmp_path / "a.nra", "-o", tmp_path / "a.nra", "--new-key", tmp_path / "new.key", *options)
    assert samples_of(tmp_path / "a.nra", key=key) == expected
    new_files = files_of(tmp_path / "a.nra")
    assert (new_files.keys() & old_files.keys(), len(new_files)) == ({""}, 1 + volumes)
