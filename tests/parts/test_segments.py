import io
import json
import random
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import nra_reader
import nra_writer
from nra_reader.errors import UsageError
from nra_reader.media.decode import decode_audio
from nra_writer.export.files import extract_files
from nra_writer.export.webdataset import extract_webdataset
from nra_writer.quality.report import make_report
from tests.support import clips
from tests.support.archives import pack, write_files

RATE = 8000
COLUMNS = {"segments": {"start": "start", "end": "end"}}


def sound(seconds, seed=0, channels=1):
    return np.random.default_rng(seed).integers(-9000, 9000, (int(seconds * RATE), channels), np.int16)


def recording(seconds, seed=0, format="WAV", subtype="PCM_16", channels=1):
    file = io.BytesIO()
    soundfile.write(file, sound(seconds, seed, channels) / 32768, RATE, subtype, format=format)
    return file.getvalue()


def span_of(content, start, end):
    whole = decode_audio(content)
    return whole[round(start * whole.sampling_rate) : round(end * whole.sampling_rate)]


def table_of(spans):
    return "\n".join(["file_name,start,end", *(",".join(map(str, row)) for row in spans)]).encode()


def packed(tmp_path, files, spans, **sections):
    source = write_files(tmp_path / "in", files | {"metadata.csv": table_of(spans)})
    sections = {"source_keys": COLUMNS, "normalize": {}} | sections
    return pack(source, tmp_path / "a.nra", **sections)


RECORDINGS = {
    "wav": lambda: recording(6),
    "float wav": lambda: recording(6, subtype="FLOAT", channels=2),
    "mu-law wav": lambda: recording(6, subtype="ULAW"),
    "rf64": lambda: recording(6, format="RF64", subtype="PCM_24"),
    "aiff": lambda: recording(6, format="AIFF", channels=3),
    "flac": lambda: recording(6, format="FLAC"),
    "deep flac": lambda: recording(6, format="FLAC", subtype="PCM_24", channels=2),
    **{kind: lambda kind=kind: clips.compressed(kind, 6) for kind in clips.ALL_KINDS},
    "adpcm wav": lambda: recording(6, subtype="IMA_ADPCM"),
    "chained mp3": lambda: clips.compressed("mp3", 3) * 2,
}
FETCHED_WHOLE = ("adpcm wav", "chained mp3", "mp3 in wav")


@pytest.mark.parametrize("kind", RECORDINGS)
def test_a_segment_is_its_span_of_what_the_whole_recording_decodes_to(tmp_path, kind):
    content = RECORDINGS[kind]()
    whole = decode_audio(content)
    seconds = len(whole) / whole.sampling_rate
    chance = random.Random(kind)
    starts = [round(chance.uniform(0, 5), 4) for _ in range(6)]
    spans = [(0, 0.001), (0.002, 1), (seconds - 0.001, seconds), *((at, at + chance.random()) for at in starts)]
    # The format is known by the content.
    packed(tmp_path, {"a.wav": content}, [("a.wav", *span) for span in spans])
    decoded = nra_reader.open(tmp_path / "a.nra", decode=True)
    undecoded = nra_reader.open(tmp_path / "a.nra")
    # These codecs add noise of their own, or never quite forget what came before.
    tolerance = 2e-3 if kind in ("aac", "opus", "mp2") or kind.startswith("m4a") else 1e-6
    assert len(decoded) == len(spans)
    for sample, as_bytes, duration, span in zip(decoded, undecoded, decoded.column("duration"), spans, strict=True):
        assert sample["audio"].sampling_rate == whole.sampling_rate
        expected = whole[round(span[0] * whole.sampling_rate) : round(span[1] * whole.sampling_rate)]
        np.testing.assert_allclose(sample["audio"], expected, rtol=0, atol=tolerance)
        np.testing.assert_array_equal(decode_audio(as_bytes["audio"]), sample["audio"])
        assert duration == pytest.approx(len(expected) / whole.sampling_rate)
    assert (max(decoded.column("audio.bytes")) == len(content)) == (kind in FETCHED_WHOLE)


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_a_recording_is_stored_once_and_a_segment_fetches_little_of_it(tmp_path, server, stock, format):
    content = recording(200, format=format)
    name = f"a.{format.lower()}"
    spans = [(name, start, start + length) for start in range(3, 180, 17) for length in (0.3, 9)]
    summary = packed(tmp_path, {name: content}, spans, archive={"encrypt": False})
    assert summary.archive_bytes < 1.02 * len(content)
    data = nra_reader.open(f"{server.url}/a.nra", decode=True, fields="audio")
    assert (data.info.format_version, data.info.duplicates) == (3, 0)
    data[0]
    for position, (_, start, end) in enumerate(spans):
        server.requests.clear()
        assert len(data[position]["audio"]) == round((end - start) * RATE)
        # Each end of the span may lie in a block of its own, of at most 64 KiB.
        assert server.bytes_sent < 2 * RATE * (end - start) + 2 * 2**16 + 5000
    assert bytes(stock.BetaArchive(str(tmp_path / "a.nra")).read_file(name)) == content
    assert data.open_file(3, whole=True).read() == content
    assert soundfile.info(data.open_file(3)).duration == 9
    assert nra_reader.open(tmp_path / "a.nra", decode=True, sampling_rate=16_000)[1]["audio"].shape == (144_000,)


@pytest.mark.parametrize("given", ["in", "in/train_manifest.json", "in.zip"])
def test_nemos_manifests_are_detected(tmp_path, given):
    files = {"wavs/a.wav": recording(5), "wavs/b.wav": recording(5, seed=1)}
    rows = [
        {"audio_filepath": "wavs/b.wav", "duration": 5.0, "text": "whole"},
        {"audio_filepath": "wavs/a.wav", "offset": 1.5, "duration": 0.5, "text": "one"},
        {"audio_filepath": "wavs/b.wav", "offset": 4, "duration": 1.004, "text": "two"},
        {"audio_filepath": "wavs/a.wav", "offset": 0, "duration": 2, "text": "three"},
    ]
    manifest = {"train_manifest.json": "\n".join(map(json.dumps, rows)).encode()}
    write_files(tmp_path / "in", files | manifest)
    with zipfile.ZipFile(tmp_path / "in.zip", "w") as zipped:
        for name, content in (files | manifest).items():
            zipped.writestr(name, content)
    nra_writer.pack(tmp_path / given, tmp_path / "a.nra")
    data = nra_reader.open(tmp_path / "a.nra", split="train", decode=True)
    stored = {sample["text"]: sample["audio"] for sample in data}
    assert len(stored) == len(rows)
    for row in rows:
        start = row.get("offset", 0)
        expected = span_of(files[row["audio_filepath"]], start, start + row["duration"])
        np.testing.assert_array_equal(stored[row["text"]], expected)


def test_kaldis_segments_are_detected_and_get_their_own_texts(tmp_path):
    files = {f"audio/{name}.wav": recording(4, seed) for seed, name in enumerate("abcd")}
    lists = {
        "data/train/wav.scp": "A audio/a.wav\nB audio/b.wav\nD audio/d.wav\n",
        "data/train/segments": "a1 A 0.5 1.0\na2 A 2 -1\nb1 B 1.25 3\nb2 B 3 3.5\n",
        "data/train/text": "a2 second one\na1 first one\nb2 fourth one\n",
        "data/train/utt2spk": "a1 ann\na2 bob\nb1 ann\nb2 ann\n",
        "data/test/wav.scp": "C audio/c.wav\n",
        "data/test/segments": "a1 C 1 2\n",
        "data/test/text": "a1 fifth one\n",
        "data/test/utt2spk": "a1 cy\n",
    }
    write_files(tmp_path / "in", files | {name: text.encode() for name, text in lists.items()})
    nra_writer.pack(tmp_path / "in", tmp_path / "a.nra")
    data = nra_reader.open(tmp_path / "a.nra", decode=True)
    assert data.splits == {"train": 4, "test": 1}
    expected = [
        ("a", 0.5, 1, "first one", "ann"),
        ("a", 2, 4, "second one", "bob"),
        ("b", 1.25, 3, None, "ann"),
        ("b", 3, 3.5, "fourth one", "ann"),
        ("c", 1, 2, "fifth one", "cy"),
    ]
    for sample, (name, start, end, text, speaker) in zip(data, expected, strict=True):
        assert (sample["text"], sample["speaker"]) == (text, speaker)
        np.testing.assert_array_equal(sample["audio"], span_of(files[f"audio/{name}.wav"], start, end))


def test_other_tables_must_say_what_their_times_mean(tmp_path):
    files = {"a.wav": recording(3)}
    spans = [("a.wav", 500, 1000), ("a.wav", "0:01.5", 2500)]
    with pytest.raises(UsageError, match=r"name a\.wav.*set source\.segments to \{start: start, end: end\}"):
        packed(tmp_path, files, spans, source_keys={})
    with pytest.raises(UsageError, match='has the column "length"'):
        packed(tmp_path, files, spans, source_keys={"segments": {"start": "start", "duration": "length"}})
    packed(tmp_path, files, spans, source_keys={"segments": COLUMNS["segments"] | {"per_second": 1000}})
    assert nra_reader.open(tmp_path / "a.nra").column("duration") == [0.5, 1]
    packed(tmp_path, files, spans, source_keys={"segments": False})
    assert nra_reader.open(tmp_path / "a.nra").column("duration") == [3, 3]


def test_bad_spans_and_bad_recordings_are_rejected_with_their_reasons(tmp_path):
    reasons = {
        ("a.wav", 2.5, 3.2): "a.wav: its segment, from 2.5 to 3.2 s, lies outside its recording of 3 s",
        ("a.wav", 3, -1): "from 3 s, lies outside its recording",
        ("a.wav", 2, 1): "is empty or starts before its recording",
        ("a.wav", -1, 1): "is empty or starts before its recording",
        ("a.wav", 1, 1.00001): "holds no sound",
        ("a.wav", "nan", 1): "column \"start\": 'nan' is no time",
        ("a.wav", "", 1): 'has no time in "start"',
        ("cut.wav", 0, 1): "cut short",
    }
    files = {"a.wav": recording(3), "cut.wav": recording(3)[:-999]}
    packed(tmp_path, files, [*reasons, ("a.wav", 1, 2)], max_rejected=99, normalize={"check": "none"})
    data = nra_reader.open(tmp_path / "a.nra")
    assert len(data) == 1
    for (_, _, reason), expected in zip(data.rejects(), reasons.values(), strict=True):
        assert expected in reason


def test_exports_and_transforms_get_the_segment_alone(tmp_path):
    content = recording(4, format="FLAC")
    spans = [("a.flac", 1, 1.5), ("a.flac", 2, 4)]
    packed(tmp_path, {"a.flac": content}, spans)
    data = nra_reader.open(tmp_path / "a.nra")
    extract_files(data, tmp_path / "files")
    extract_webdataset(data, tmp_path / "tars")
    data.to_parquet(tmp_path / "parquet")
    with tarfile.open(tmp_path / "tars/data-000000.tar") as tar:
        in_tar = [tar.extractfile(name).read() for name in ("a.wav", "a-row2.wav")]
    in_files = [(tmp_path / "files" / name).read_bytes() for name in ("a.wav", "a-row2.wav")]
    in_parquet = [cell["bytes"] for cell in pq.read_table(tmp_path / "parquet/data")["audio"].to_pylist()]
    assert in_tar == in_files == in_parquet
    for exported, (_, start, end) in zip(in_files, spans, strict=True):
        np.testing.assert_array_equal(decode_audio(exported), span_of(content, start, end))

    nra_writer.pack(tmp_path / "a.nra", tmp_path / "b.nra", transform=with_size, depends_on=[], workers=1)
    transformed = nra_reader.open(tmp_path / "b.nra")
    assert transformed.column("size") == list(map(len, in_files))
    assert transformed.column("audio") == in_files
    assert transformed.open_file(1, "audio", whole=True).read() == content


def with_size(sample):
    return sample | {"size": len(sample["audio"])}


def test_a_recording_is_converted_once_and_its_segments_follow(tmp_path):
    settings = {"audio": {"rate": 16_000, "format": "flac"}}
    packed(tmp_path, {"a.wav": recording(4)}, [("a.wav", 1, 1.5), ("a.wav", 2, 3)], normalize=settings)
    data = nra_reader.open(tmp_path / "a.nra", decode=True)
    assert {"a.flac", "a-row2.flac"} < set(data.file_ids())
    np.testing.assert_array_equal(data[1]["audio"], decode_audio(data.read_file("a.flac"))[32_000:48_000])


def test_only_equal_spans_of_a_recording_are_duplicates(tmp_path):
    spans = [("a.wav", 0, 1), ("a.wav", 1, 2), ("a.wav", 0, 1)]
    packed(tmp_path, {"a.wav": recording(3)}, spans)
    report = make_report(nra_reader.open(tmp_path / "a.nra"))
    assert report.findings.exact_groups == [["a", "a-row3"]]
    packed(tmp_path, {"a.wav": recording(3)}, spans, archive={"drop_duplicates": "media"})
    assert nra_reader.open(tmp_path / "a.nra").column("start") == [0, 1]


def test_segments_survive_several_volumes_and_a_rewrite(tmp_path):
    files = {f"{number}.wav": recording(10, seed=number % 3) for number in range(4)}
    spans = [(name, start, start + 2) for name in files for start in (0, 3, 6)]
    packed(tmp_path, files, spans, archive={"volume_size": 100_000})
    pack(tmp_path / "a.nra", tmp_path / "b.nra", archive={"encrypt": False})
    first, second = (nra_reader.open(tmp_path / name, decode=True) for name in ("a.nra", "b.nra"))
    assert len(first.info.volumes) > 1
    assert first.info.format_version == second.info.format_version == 3
    for data in (first, second):
        assert data.info.block_bytes < 3.1 * len(files["0.wav"])
        for sample, (name, start, end) in zip(data, spans, strict=True):
            np.testing.assert_array_equal(sample["audio"], span_of(files[name], start, end))


def first_values(samples):
    return [float(decode_audio(sample["audio"])[0]) for sample in samples]


def test_a_comment_on_a_manifests_first_line_is_rejected_and_its_rows_are_still_segments(tmp_path):
    rows = [json.dumps({"audio_filepath": "a.wav", "offset": start, "duration": 1}) for start in range(3)]
    files = {"a.wav": recording(6), "manifest.json": "\n".join(["# made on Monday", *rows]).encode()}
    summary = nra_writer.pack(write_files(tmp_path / "in", files), tmp_path / "a.nra", workers=1)
    assert (summary.samples, summary.rejected) == (3, 1)
    assert nra_reader.open(tmp_path / "a.nra").column("audio.duration") == [1, 1, 1]


def test_times_that_mix_whole_numbers_and_fractions_bring_no_facts_of_their_own(tmp_path):
    rows = [json.dumps({"file_name": "a.wav", "start": start, "end": 3}) for start in (0, 1.5)]
    source = write_files(tmp_path / "in", {"a.wav": recording(6), "metadata.jsonl": "\n".join(rows).encode()})
    nra_writer.pack(source, tmp_path / "a.nra", workers=1, **COLUMNS)
    data = nra_reader.open(tmp_path / "a.nra")
    assert data.column("duration") == [3, 1.5]
    assert [name for name in pa.table(data).column_names if name.startswith("start.")] == ["start.bytes"]


def test_segments_stay_themselves_through_edits(tmp_path):
    files = {"a.wav": recording(6), "b.wav": recording(6, seed=1)}
    for name, starts in (("a.wav", (0, 1, 2)), ("b.wav", (2, 4))):
        rows = [json.dumps({"audio_filepath": name, "offset": start, "duration": 1}) for start in starts]
        write_files(tmp_path / name[0], {name: files[name], "manifest.json": "\n".join(rows).encode()})
    path = tmp_path / "a.nra"
    nra_writer.pack(tmp_path / "a", path)
    nra_writer.edit(path, drop=["a"], append=tmp_path / "b", columns={"first": first_values}, depends_on=[])
    kept = [("a.wav", 1), ("a.wav", 2), ("b.wav", 2), ("b.wav", 4)]
    expected = [span_of(files[name], start, start + 1) for name, start in kept]
    for is_compacted in (False, True):
        if is_compacted:
            nra_writer.compact(path)
        nra_writer.verify(path).require()
        data = nra_reader.open(path, decode=True)
        np.testing.assert_array_equal([sample["audio"] for sample in data], expected)
        assert data.column("first") == [sound[0] for sound in expected]
        assert data.open_file("b", "audio", whole=True).read() == files["b.wav"]
        assert data.info.file_bytes < 2.1 * len(files["a.wav"])
        with pytest.raises(UsageError, match="cannot set the offset of 'b', since its segment was cut by that time"):
            nra_writer.edit(path, update={"b": {"offset": 3}})
