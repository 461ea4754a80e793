"""A clip is decoded whole, as FFmpeg decodes it, or is rejected."""

import io
import pickle
import random
import sys
import wave

import numpy as np
import pytest
import soundfile
import soxr

import nra_reader
import nra_writer
from nra_reader.errors import BadValue, UsageError
from nra_reader.media import decode
from nra_reader.media.clips import check_clip
from nra_reader.media.decode import decode_audio
from nra_reader.media.excerpts import excerpt
from nra_reader.training import DataLoader, mix
from nra_writer.formats import media_extension
from nra_writer.quality.media import audio_facts
from tests.support.clips import ALL_KINDS, compressed, ffmpeg_sound
from tests.support.made_data import clip
from tests.support.sources import read, write

CHAINED_KINDS = ["mp3", "bare mp3", "aac", "opus", "vorbis", "flac in ogg"]
ID3V1 = b"TAG" + b"title".ljust(125)
ID3V2 = b"ID3\3\0\0\0\0\0\x14" + bytes(20)


def reason(content, decode=True):
    with pytest.raises(BadValue) as caught:
        check_clip(content, decode)
    return str(caught.value)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_every_use_of_a_clip_gets_ffmpegs_sound_whatever_its_name(tmp_path, kind):
    content = compressed(kind)
    expected, rate = ffmpeg_sound(content)
    sound = decode_audio(content)
    np.testing.assert_allclose(sound, expected, atol=1e-6)
    assert (sound.sampling_rate, sound.dtype) == (rate, "float32")

    write(tmp_path, {"a.flac": content})
    facts = check_clip(content, decode=True)
    assert facts == check_clip(tmp_path / "a.flac", decode=False)
    assert facts["duration"] == audio_facts(content)["duration"] == len(expected) / rate
    assert len(decode_audio(excerpt(content))) / 22_050 == pytest.approx(2, abs=0.1)
    converted = read(tmp_path, {"audio": {"format": "flac"}}).samples["a"].fields["audio"]
    np.testing.assert_allclose(decode_audio(converted.content), expected, atol=2**-15)


def test_m4a_and_aac_are_audio(tmp_path):
    files = {"a.m4a": compressed("m4a"), "b.aac": compressed("aac"), "c.m4a": compressed("alac")}
    blobs = [sample.fields["audio"] for sample in read(write(tmp_path, files), {"check": "decode"}).samples.values()]
    described = [(blob.kind, blob.facts["format"], blob.facts["encoding"]) for blob in blobs]
    assert described == [("audio", "M4A", "AAC"), ("audio", "AAC", "AAC"), ("audio", "M4A", "ALAC")]


def test_bytes_with_no_name_are_known_by_their_start():
    extensions = [media_extension(compressed(kind)[:4096]) for kind in ("bare mp3", "aac", "m4a", "flac in ogg")]
    assert extensions == ["mp3", "aac", "m4a", "oga"]
    others = [("a" * 999).encode("utf-16"), np.tile(np.int16([-1, 16]), 999).tobytes(), b"\xff\xfb\x90" + bytes(999)]
    assert not any(map(media_extension, others))


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("kind", ALL_KINDS)
def test_a_cut_clip_is_rejected(kind, decode):
    content = compressed(kind)
    for length in (3, 40, len(content) // 2 + 7, len(content) - 30, len(content) - 2):
        assert reason(content[:length], decode)


@pytest.mark.parametrize("format", ["NIST", "VOC", "SVX", "CAF"])
def test_a_cut_clip_of_a_rarer_format_is_rejected(format):
    file = io.BytesIO()
    soundfile.write(file, np.zeros(8000), 8000, format=format)
    assert check_clip(file.getvalue(), decode=True)["duration"] == 1
    assert "cut short" in reason(file.getvalue()[:-100])


def test_a_cut_between_pages_or_frames_is_rejected_where_it_shows():
    ogg = compressed("opus")
    cut_ogg = ogg[: ogg.rindex(b"OggS")]
    assert "lacks its last page" in reason(cut_ogg)
    assert "lacks its last page" in reason(cut_ogg + ogg)
    assert "cut short" in reason(ogg[:-100] + bytes(4096))
    mp3 = compressed("mp3")
    assert "cut short" in reason(mp3[: mp3.rindex(b"\xff\xfb")])


@pytest.mark.parametrize("kind", CHAINED_KINDS)
def test_a_hole_in_the_middle_is_rejected(kind):
    content = bytearray(compressed(kind, seconds=4))
    middle = len(content) * 2 // 3
    content[middle : middle + 1501] = bytes(1501)
    assert reason(bytes(content))


def test_a_reader_decodes_what_there_is_of_a_clip_that_only_ends_abruptly():
    assert len(decode_audio(compressed("bare mp3")[:-30])) / 48_000 == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("kind", ALL_KINDS)
def test_tags_and_zeros_after_the_sound_are_no_damage(kind):
    content = compressed(kind)
    for tail in (bytes(4096), ID3V1, ID3V2, b"APETAGEX" + random.Random(0).randbytes(20_000)):
        assert check_clip(content + tail, decode=True) == check_clip(content, decode=True)


@pytest.mark.parametrize("start", [ID3V2, ID3V2 + bytes(500), bytes(500), b"half a frame"])
def test_an_mp3_may_start_late(start):
    content = compressed("bare mp3")
    assert np.array_equal(decode_audio(start + content), decode_audio(content))


@pytest.mark.parametrize("between", [b"", ID3V1 + ID3V2])
@pytest.mark.parametrize("kind", CHAINED_KINDS)
def test_a_chained_file_is_whole(kind, between):
    parts = [compressed(kind), compressed(kind, seconds=1)]
    content = between.join(parts)
    assert len(decode_audio(content)) == sum(len(decode_audio(part)) for part in parts)
    assert check_clip(content, decode=False)["duration"] == pytest.approx(3, abs=0.15)


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("kind", ["mp3", "bare mp3", "aac", "vorbis"])
def test_a_chained_file_whose_streams_differ_is_refused(kind, decode):
    for other in (compressed(kind, rate=16_000), compressed(kind, channels=1)):
        assert "changes from 2 channel(s) at 48,000 Hz" in reason(compressed(kind) + other, decode)


def test_flac_files_in_a_row_are_refused():
    file = io.BytesIO()
    soundfile.write(file, np.zeros(800), 8000, format="FLAC")
    assert check_clip(file.getvalue() + ID3V1, decode=True)["duration"] == 0.1
    assert "several FLAC files" in reason(file.getvalue() * 2)


def test_a_list_of_other_files_is_no_clip(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"a.mp3": compressed("mp3")}))
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\na.mp3\n#EXT-X-ENDLIST\n"
    for content in (playlist, ID3V2 + playlist, b"ffconcat version 1.0\nfile a.mp3\n"):
        assert "no known format" in reason(content)


def test_a_clip_that_states_no_length_is_held_to_the_limit(monkeypatch):
    monkeypatch.setattr(decode, "MAX_MEMBER_BYTES", 100_000)
    with pytest.raises(BadValue, match="over the limit"):
        decode_audio(compressed("bare mp3"))
    with pytest.raises(BadValue, match="over the limit"):
        decode_audio(compressed("bare mp3", rate=8000), 48_000)


@pytest.fixture
def archive(tmp_path):
    files = {"a.mp3": compressed("mp3"), "b.wav": clip(0, 4000, rate=8000)}
    nra_writer.pack(write(tmp_path / "clips", files), tmp_path / "a.nra", workers=1)
    return tmp_path / "a.nra"


def test_without_av_a_compressed_clip_names_it_and_is_no_reject(archive, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    data = nra_reader.open(archive, decode=True)
    assert len(data[1]["audio"]) == 4000
    with pytest.raises(UsageError, match="needs av"):
        data[0]
    with pytest.raises(UsageError, match="needs av"):
        excerpt(compressed("opus"))
    with pytest.raises(UsageError, match="needs av"):
        read(archive.parent / "clips", {"check": "decode"})


def test_open_resamples_as_it_decodes(archive):
    data = nra_reader.open(archive, decode=True, sampling_rate=16_000)
    for sample, original in zip(data, nra_reader.open(archive, decode=True), strict=True):
        expected = soxr.resample(np.asarray(original["audio"]), original["audio"].sampling_rate, 16_000)
        np.testing.assert_allclose(sample["audio"], expected, atol=1e-6)
    for samples in (data, data.select([1, 0]), mix([data, data])):
        for copy in (samples, pickle.loads(pickle.dumps(samples))):
            assert {sample["audio"].sampling_rate for sample in copy} == {16_000}
    loader = DataLoader(data, batch_size=2, num_workers=1, collate_fn=list)
    assert sorted(len(sample["audio"]) for batch in loader for sample in batch) == [8000, 32_000]


@pytest.mark.parametrize(("decode", "rate"), [(False, 16_000), (True, 0), (True, 16), (True, 16e3), (True, "16000")])
def test_a_sampling_rate_that_cannot_be_followed_is_refused(archive, decode, rate):
    with pytest.raises(UsageError, match="sampling_rate"):
        nra_reader.open(archive, decode=decode, sampling_rate=rate)


def test_a_wav_whose_header_states_only_its_first_block_is_read_to_its_end():
    sound = (np.sin(np.arange(48_000) / 9) * 9000).astype("<i2")
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        for block in np.split(sound, 48):
            writer.writeframesraw(block.tobytes())
        unfinished = file.getvalue()
    assert np.array_equal(np.asarray(decode_audio(unfinished)) * 32_768, sound)
    for after in (b"stray", bytes(9000), b"ID3\3" + b"\1" * 9000, b"note\x28\x23\0\0" + b"\1" * 9000):
        assert check_clip(file.getvalue() + after, decode=True)["duration"] == 3


def test_m4a_files_in_a_row_are_refused():
    assert "several M4A files" in reason(compressed("m4a") * 2)


def test_an_audiobook_is_audio(tmp_path):
    result = read(write(tmp_path, {"a.m4b": compressed("m4a"), "b.m4b": compressed("m4a")[:9000]}), {"check": "decode"})
    assert (list(result.values["a"]), list(result.rejected)) == (["audio"], ["b"])
