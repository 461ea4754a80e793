"""A prefix in a real S3 server as a source, against the same files on disk."""

import gzip
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import nra_writer
from nra_reader.errors import SourceError, UsageError
from nra_writer.sources.discovery.locate import locate
from nra_writer.sources.discovery.s3 import find_in_bucket
from nra_writer.sources.download import fetch, fetch_all
from tests.support.archives import files_of, samples_of, write_files, write_shards
from tests.support.made_data import picture
from tests.support.publishing import FolderPlace, Project
from tests.support.sources import manifest_for, read

pytestmark = pytest.mark.slow

NAMES = ["a b/c+d", "a+b/100%25", "día/猫", "what/?#&=", "what/[x] {y}*"]


def table(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder.mkdir()
    pq.write_table(pa.table({"text": ["one", "two"], "label": [0, 1]}), folder / "train.parquet")


def weights(folder):
    import numpy as np
    from safetensors.numpy import save

    write_files(folder, {"model.safetensors": save({"w": np.arange(6.0)}), "config.json": b'{"model_type": "x"}'})


KINDS = {
    "folder": lambda folder: write_files(folder, {f"{name}.jpg": picture(n) for n, name in enumerate(NAMES)}),
    "metadata": lambda folder: write_files(
        folder, {"a.jpg": picture(0), "metadata.csv": b"file_name,says\na.jpg,hi\n"}
    ),
    "webdataset": lambda folder: write_shards(folder, range(2)),
    "parquet": table,
    "csv": lambda folder: write_files(folder, {"rows.csv": b"text,label\none,a\ntwo,b\n"}),
    "jsonl": lambda folder: write_files(folder, {"rows.jsonl.gz": gzip.compress(b'{"text": "one"}\n')}),
    "text": lambda folder: write_files(folder, {"a.txt": b"one\ntwo\n", "empty.txt": b""}),
    "model": weights,
    "archive": None,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_what_it_gives_from_a_disk(bucket, tmp_path, kind):
    (KINDS[kind] or KINDS["folder"])(source := tmp_path / "source")
    name = ""
    if kind == "archive":
        nra_writer.pack(source, (source := tmp_path / "packed") / (name := "a.nra"))
    bucket.write_folder(source, "source/")
    nra_writer.pack(source / name, tmp_path / "disk.nra", check="none")
    nra_writer.pack(bucket.at(f"source/{name}"), tmp_path / "bucket.nra", check="none", workers=1)
    assert files_of(tmp_path / "bucket.nra") == files_of(tmp_path / "disk.nra")


def names(address):
    return [file.name for file in find_in_bucket(address).files]


def test_a_listing_goes_past_a_thousand_keys(bucket):
    keys = [f"many/{number % 3}/é {number:04}+.txt" for number in range(1003)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda key: bucket.write({key: b"x"}), keys))
    assert names(bucket.address) == sorted(keys)


def test_a_path_is_a_folder_an_object_or_a_pattern(bucket):
    bucket.write(dict.fromkeys(["set/00.tar", "set/01.tar", "set/more/02.tar", "set2/03.tar", "odd[1]/a.tar"], b"x"))
    assert names(bucket.at("set")) == names(bucket.at("set/")) == ["00.tar", "01.tar", "more/02.tar"]
    assert names(bucket.at("set/01.tar")) == ["01.tar"]
    assert names(bucket.at("set/*.tar")) == names(bucket.at("set/{00..01}.tar")) == ["00.tar", "01.tar"]
    assert names(bucket.at("{set/more,set2}")) == ["set/more/02.tar", "set2/03.tar"]
    assert names(bucket.at("odd[1]")) == ["a.tar"]
    for path, said in (("se", "does not exist"), ("set/{00..02}.tar", "02.tar does not"), ("*.zip", "No file matches")):
        with pytest.raises(UsageError, match=said):
            names(bucket.at(path))


def test_what_is_not_data_is_passed_over(bucket):
    ours = ["published/.nra-pipeline/journal", "published/a.nra", "work/a/.nra-pipeline/lease", "work/a/parts/x"]
    bucket.write(dict.fromkeys([*ours, "cat/1.txt", ".env", ".git/HEAD", ".git/a/b"], b"x"))
    bucket.write({"mine.key": b"ab" * 32 + b"\n", "cat/": b"", ".aws/credentials": b"x", "cat/.2.txt": b"x"})
    found = locate(manifest_for(bucket.address).source, None, [])
    assert [file.name for file in found.files] == ["cat/1.txt"]
    skipped = sorted(remark.key for remark in found.remarks)
    assert skipped == [".aws/credentials", ".env", ".git", "cat/.2.txt", "mine.key"]
    assert list(read(bucket.at("cat/.2.txt")).samples) == [".2"]


def test_an_encoding_that_came_with_the_upload_changes_no_byte(bucket):
    bucket.write({"a.bin": b"stored as it is"}, ContentEncoding="br")
    assert read(bucket.address, kind="folder").rows == [{"file": b"stored as it is"}]


def test_an_object_that_changed_since_the_listing_is_refused(bucket, tmp_path):
    bucket.write({"a.txt": b"old"})
    (file,) = find_in_bucket(bucket.address).files
    bucket.write({"a.txt": b"new"})
    with pytest.raises(SourceError, match="no longer the file that was listed"):
        fetch(file.downloads[0], tmp_path / "a")


def test_small_objects_are_fetched_side_by_side(bucket, s3_proxy, tmp_path):
    bucket.write({f"{number}.txt": b"x" for number in range(20)})
    files, together = find_in_bucket(bucket.address).files, threading.Barrier(20, timeout=10)

    def hold(request):
        together.wait()

    s3_proxy.on_request = hold
    fetch_all({file.downloads[0]: tmp_path / file.name for file in files})
    assert not together.broken


def test_an_unchanged_prefix_is_not_downloaded_again(bucket, s3_proxy, tmp_path):

    bucket.write({f"cat/{number}.jpg": picture(number) for number in range(3)})
    project, place = Project(tmp_path), FolderPlace(tmp_path / "published")
    manifest = project.manifest("photos", source={"path": bucket.address})
    assert project.publish(manifest, place).changed
    s3_proxy.requests.clear()
    assert not project.publish(manifest, place).changed
    assert not [request for request in s3_proxy.requests if request.path.endswith(".jpg")]
    bucket.write({"cat/0.jpg": picture(9)})
    assert project.publish(manifest, place).changed


def test_pack_writes_to_a_bucket_and_takes_its_old_volumes_away(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_shards(source := tmp_path / "source", range(3))
    for seed in (0, 1):
        write_shards(source, range(3), samples=12 + seed)
        bucket.write_folder(source)
        nra_writer.pack(bucket.address, bucket.at("a.nra"), volume_size=1000, check="none", workers=1)
        nra_writer.pack(source, tmp_path / "out" / "a.nra", volume_size=1000, check="none")
        written = {path.relative_to(tmp_path / "out").as_posix(): path for path in tmp_path.glob("out/**/*.nra")}
        assert len(written) == 4
        stored = {path: content for path, content in bucket.files().items() if not path.endswith(".tar")}
        assert stored == {path: file.read_bytes() for path, file in written.items()}
    assert samples_of(bucket.at("a.nra"), decode=False) == samples_of(tmp_path / "out" / "a.nra", decode=False)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and "packed" not in path.parts]
    with pytest.raises(nra_writer.StorageError, match="no bucket nowhere"):
        nra_writer.pack(source, "s3://nowhere/a.nra")
