import io
import random
import tracemalloc
import zipfile

import av
import h5py
import numpy as np
import pytest
import soundfile

import nra_reader
import nra_writer
from nra_reader.errors import DamagedArchiveError, UsageError
from nra_reader.limits import MiB
from nra_reader.reading import stored_file
from tests.promises.frozen import FIXTURES
from tests.support.archives import flip, pack, stock_archive_of, write_files

SOUND = np.random.default_rng(0).integers(-3000, 3000, 16_000 * 200, np.int16)


def wav():
    file = io.BytesIO()
    soundfile.write(file, SOUND, 16_000, format="WAV")
    return file.getvalue()


def packed(tmp_path, name, content, **sections):
    source = write_files(tmp_path / "in", {name: content})
    pack(source, tmp_path / "a.nra", source_keys={"unit": "file"}, **sections)
    return tmp_path / "a.nra"


@pytest.mark.parametrize("encrypt", [True, False])
def test_any_reads_and_seeks_give_what_a_file_in_memory_gives(tmp_path, server, encrypt):
    content = wav()
    path = packed(tmp_path, "a.wav", content, archive={"encrypt": encrypt})
    chance = random.Random(encrypt)
    for address in (path, f"{server.url}/a.nra"):
        expected = io.BytesIO(content)
        with nra_reader.open(address) as data, data.open_file(0) as file:
            for _ in range(150):
                size = int(2 ** chance.uniform(0, 20)) - 1
                position = chance.randrange(len(content) + 100)
                method, *arguments = chance.choice(
                    [
                        *[("read", size)] * 3,
                        ("readline",),
                        ("seek", position),
                        ("seek", size, io.SEEK_CUR),
                        ("seek", -size, io.SEEK_END),
                    ]
                )
                assert getattr(file, method)(*arguments) == getattr(expected, method)(*arguments)
                assert file.tell() == expected.tell()
            file.seek(0)
            assert file.read() == content
        with pytest.raises(ValueError, match="closed file"):
            file.read(1)


def test_a_size_that_is_a_narrow_numpy_integer_does_not_overflow(tmp_path):
    with nra_reader.open(packed(tmp_path, "a.wav", wav())) as data, data.open_file(0) as file:
        file.seek(65_000)
        assert file.read(np.uint16(2000)) == wav()[65_000:67_000]


def test_audio_libraries_fetch_only_the_part_that_they_read(tmp_path, server):
    packed(tmp_path, "a.wav", wav())
    with nra_reader.open(f"{server.url}/a.nra") as data:
        with data.open_file(0, "audio") as file:
            server.requests.clear()
            sound, _ = soundfile.read(file, 8000, 1_600_000, dtype="int16")
        np.testing.assert_array_equal(sound, SOUND[1_600_000:1_608_000])
        assert server.bytes_sent < 140_000
        with data.open_file(0, "audio") as file, av.open(file) as container:
            container.seek(100 * av.time_base)
            frame = next(container.decode(audio=0))
        np.testing.assert_array_equal(frame.to_ndarray()[0], SOUND[frame.pts :][: frame.samples])
        assert frame.time == pytest.approx(100, abs=1)


def test_hdf5_and_zip_files_are_read_in_place(tmp_path, server):
    rows = np.random.default_rng(0).random((4000, 500))
    hdf5, zipped = io.BytesIO(), io.BytesIO()
    with h5py.File(hdf5, "w") as file:
        file["rows"] = rows
    with zipfile.ZipFile(zipped, "w") as file:
        for number in range(40):
            file.writestr(f"{number}.bin", rows[number::40].tobytes())
    nra_writer.write([{"hdf5": hdf5.getvalue(), "zip": zipped.getvalue()}], tmp_path / "a.nra", workers=1)
    with nra_reader.open(f"{server.url}/a.nra") as data:
        with data.open_file(0, "hdf5") as file, h5py.File(file) as opened:
            np.testing.assert_array_equal(opened["rows"][2000], rows[2000])
        assert server.bytes_sent < rows.nbytes / 3
        server.requests.clear()
        with data.open_file(0, "zip") as file, zipfile.ZipFile(file) as opened:
            assert opened.read("20.bin") == rows[20::40].tobytes()
        assert server.bytes_sent < rows.nbytes / 3


def test_reading_in_sequence_reads_ahead_in_bounded_memory(tmp_path, server, monkeypatch):
    monkeypatch.setattr(stored_file, "_KEPT_BYTES", MiB)
    monkeypatch.setattr(stored_file, "_MOST_AHEAD_BYTES", 2 * MiB)
    monkeypatch.setattr(stored_file, "_TASK_BYTES", MiB // 2)
    content = random.Random(0).randbytes(16 * MiB)
    path = packed(tmp_path, "a.wav", content)
    with nra_reader.open(f"{server.url}/a.nra") as data, data.open_file(0) as file:
        chunks = len(next(data.entries()).files[0].extents)
        server.requests.clear()
        tracemalloc.start()
        try:
            for start in range(0, len(content), 10_000):
                assert file.read(10_000) == content[start : start + 10_000]
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak < 12 * MiB
    assert len(server.requests) < chunks / 3
    assert server.bytes_sent <= path.stat().st_size


def test_a_damaged_block_fails_only_its_own_reads_even_if_a_library_hides_the_error(tmp_path):
    content = wav()
    path = packed(tmp_path, "a.wav", content)
    extents = next(nra_reader.open(path).entries()).files[0].extents
    flip(path, extents[60].offset + 100)
    intact = sum(extent.size for extent in extents[:60])
    data = nra_reader.open(path)
    with data.open_file(0) as file:
        assert b"".join(file.read(1000) for _ in range(intact // 1000)) == content[: intact // 1000 * 1000]

    def read_and_hide_the_error():
        with data.open_file(0) as file:
            with pytest.raises(DamagedArchiveError):
                file.read()
            file.seek(0)
            assert file.read(4) == b"RIFF"

    with pytest.raises(DamagedArchiveError, match=r"'a\.wav' cannot be read"):
        read_and_hide_the_error()


@pytest.mark.parametrize("rows", ["files", "grouped"])
def test_short_values_open_too_and_other_fields_are_refused(tmp_path, rows):
    sample = {"text": "één", "raw": b"\0\1", "array": np.arange(3), "count": 7}
    nra_writer.write([sample], tmp_path / "a.nra", workers=1, rows=rows)
    data = nra_reader.open(tmp_path / "a.nra", decode=True)
    assert data.open_file(0, "text").read() == "één".encode()
    assert data.open_file(data[0]["__key__"], "raw").read() == b"\0\1"
    assert np.load(data.open_file(-1, "array")).tolist() == [0, 1, 2]
    with pytest.raises(UsageError, match="has a value of the type int in 'count'"):
        data.open_file(0, "count")
    with pytest.raises(UsageError, match="has no field 'video'"):
        data.open_file(0, "video")
    with pytest.raises(KeyError, match="no sample 'gone'"):
        data.open_file("gone", "text")


def test_archives_of_the_stock_tool_and_of_earlier_releases_open(tmp_path):
    (tmp_path / "stock.nra").write_bytes(stock_archive_of([("a.bin", b"first"), ("b.bin", b"second")]))
    with nra_reader.open(tmp_path / "stock.nra").open_file("b.bin") as file:
        file.seek(3)
        assert file.read() == b"ond"
    opened = 0
    for path in FIXTURES.glob("format-[12]/*.nra"):
        data = nra_reader.open(path)
        for entry, contents in data.fetch_entries(list(data.entries())[:5]):
            for file, content in zip(entry.files, contents, strict=True):
                if file.field:
                    assert data.open_file(entry.key, file.field).read() == content
                    opened += 1
    assert opened


def test_the_stock_client_reads_a_clip_that_is_cut_into_small_chunks(tmp_path, stock):
    path = packed(tmp_path, "a.wav", wav(), archive={"encrypt": False})
    assert bytes(stock.BetaArchive(str(path)).read_file("a.wav")) == wav()
