import io
import struct
import wave

import numpy as np
import pytest
import soundfile

from nra_reader.media.decode import decode_audio
from nra_reader.media.excerpts import excerpt
from tests.support.clips import reference_sound
from tests.support.sources import read, write


def tone(rate, channels=1, format="WAV", subtype=None, level=0.5):
    """One second of 440 Hz."""
    file = io.BytesIO()
    samples = level * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    soundfile.write(file, np.stack([samples] * channels, axis=1), rate, subtype, format=format)
    return file.getvalue()


def clips(folder, check="decode", **audio):
    result = read(folder, {"check": check, "audio": audio or None})
    return {key: sample.fields["audio"] for key, sample in result.samples.items()}, result.rejected


def test_facts_are_spelled_as_soundfile_spells_them(data):
    found, rejected = clips(data / "audio-encodings")
    assert (len(found), rejected) == (13, {})
    for blob in found.values():
        path = data / "audio-encodings" / blob.id
        samples, rate = reference_sound(path.read_bytes())
        info = soundfile.info(path)
        assert blob.content == path.read_bytes()
        assert blob.facts == {
            "format": info.format,
            "encoding": info.subtype,
            "rate": rate,
            "channels": info.channels,
            "duration": len(samples) / rate,
        }


def test_cut_and_false_clips_are_rejected(tmp_path, data):
    files = {f"{name}.{name}": tone(8000, format=name.upper()) for name in ("wav", "flac", "aiff", "au", "w64", "rf64")}
    files["opus.opus"] = (data / "audio-encodings/test_audio_48000.opus").read_bytes()
    speech = soundfile.read(data / "audio-encodings/test_audio_44100.wav")
    for name in ("mp3", "ogg"):
        soundfile.write(file := io.BytesIO(), *speech, format=name)
        files[f"{name}.{name}"] = file.getvalue()
    assert clips(write(tmp_path, files))[1] == {}
    cut = {name: content[: len(content) * 2 // 3] for name, content in files.items()}
    found, rejected = clips(
        write(tmp_path, {**cut, "page.wav": b"<html>" * 50, "empty.mp3": b"", "header.wav": tone(8000)[:44]})
    )
    assert (list(found), len(rejected)) == ([], 12)
    assert "cut short" in rejected["wav"]


@pytest.mark.parametrize("check", ["header", "decode"])
@pytest.mark.parametrize(("riff_size", "data_size"), [(0xFFFFFFFF, 0xFFFFFFFF), (0, 0), (36, 0), (0xFFFFFFFF, 0)])
def test_a_wav_whose_header_was_never_finished_is_whole(tmp_path, check, riff_size, data_size):
    content = bytearray(tone(8000))
    content[4:8] = struct.pack("<I", riff_size)
    content[40:44] = struct.pack("<I", data_size)
    blob = clips(write(tmp_path, {"a.wav": bytes(content)}), check)[0]["a"]
    assert (blob.facts["duration"], blob.content) == (1, content)
    assert decode_audio(blob.content).tolist() == decode_audio(tone(8000)).tolist()


def test_the_tags_of_an_empty_wav_are_no_sound(tmp_path):
    content = tone(8000)[:40] + bytes(4) + b"LIST\4\0\0\0INFO"
    assert clips(write(tmp_path, {"a.wav": content}))[1] == {"a": "a.wav: the clip holds no sound"}


@pytest.mark.parametrize(("gains", "offset", "kept"), [((1, -1), 0, 1), ((0.6, -1), 0, -1), ((1, -1), 0.3, 1)])
def test_channels_that_cancel_are_mixed_down_to_the_loudest(tmp_path, gains, offset, kept):
    sound = decode_audio(tone(8000))
    soundfile.write(tmp_path / "a.wav", np.outer(sound, gains) + offset, 8000, "FLOAT")
    result = read(tmp_path, {"audio": {"channels": 1}})
    mixed = decode_audio(result.samples["a"].fields["audio"].content)
    assert np.abs(mixed - offset - kept * sound).max() < 1e-6
    assert list(result.noticed) == ["a"]
    assert decode_audio(excerpt((tmp_path / "a.wav").read_bytes())).std() > 0.3


@pytest.mark.parametrize("gains", [(1, 0), (1, 0.5), (1, 0, 0, 0, 0, 0), (0, 0)])
def test_other_channels_are_averaged(tmp_path, gains):
    sound = decode_audio(tone(8000))
    soundfile.write(tmp_path / "a.wav", np.outer(sound, gains), 8000, "FLOAT")
    mixed = decode_audio(clips(tmp_path, channels=1)[0]["a"].content)
    assert np.abs(mixed - np.mean(gains) * sound).max() < 1e-6


def test_a_clip_that_flac_cannot_hold_is_rejected(tmp_path):
    assert "flac cannot hold 9" in clips(write(tmp_path, {"a.wav": tone(8000, 9)}), format="flac")[1]["a"]


@pytest.mark.parametrize("format", ["wav", "flac"])
@pytest.mark.parametrize("channels", [1, 2])
def test_each_clip_is_resampled_from_its_own_rate(tmp_path, format, channels):
    files = {
        "a.wav": tone(8000, subtype="ULAW"),
        "b.flac": tone(44_100, 2, "FLAC"),
        "c.wav": tone(48_000, 3, subtype="FLOAT"),
    }
    found, _ = clips(write(tmp_path, files), rate=16_000, channels=channels, format=format)
    expected = soundfile.read(io.BytesIO(tone(16_000, channels)), always_2d=True)[0]
    assert [blob.id for blob in found.values()] == [f"{name}.{format}" for name in "abc"]
    for blob in found.values():
        samples, rate = soundfile.read(io.BytesIO(blob.content), always_2d=True)
        assert (rate, samples.shape, blob.facts["format"]) == (16_000, expected.shape, format.upper())
        assert np.abs(samples - expected)[200:-200].max() < 0.03


@pytest.mark.parametrize("subtype", ["ULAW", "PCM_U8", "PCM_16", "PCM_24"])
def test_a_change_of_format_alone_loses_nothing(tmp_path, subtype):
    content = tone(8000, subtype=subtype, level=1)
    blob = clips(write(tmp_path, {"a.wav": content}), format="flac")[0]["a"]
    assert soundfile.read(io.BytesIO(blob.content))[0].tolist() == soundfile.read(io.BytesIO(content))[0].tolist()


def test_a_clip_that_conforms_is_kept_and_mu_law_is_no_plain_wav(tmp_path):
    files = {"plain.wav": tone(8000), "mu.wav": tone(8000, subtype="ULAW")}
    assert clips(write(tmp_path, files), rate=8000)[0]["mu"].content == files["mu.wav"]
    found, _ = clips(tmp_path, rate=8000, channels=1, format="wav")
    assert found["plain"].content == files["plain.wav"]
    with wave.open(io.BytesIO(found["mu"].content)) as clip:
        assert clip.getnframes() == 8000


def test_a_loud_clip_is_made_quieter_and_keeps_its_shape(tmp_path):
    blob = clips(write(tmp_path, {"a.wav": tone(8000, subtype="FLOAT", level=1.5)}), format="flac")[0]["a"]
    expected = np.sin(2 * np.pi * 440 * np.arange(8000) / 8000)
    assert np.abs(soundfile.read(io.BytesIO(blob.content))[0] - expected).max() < 1e-4


def test_a_float_clip_holds_no_time_of_day(tmp_path):
    content = clips(write(tmp_path, {"a.wav": tone(8000, subtype="FLOAT")}), rate=16_000)[0]["a"].content
    assert content[content.index(b"PEAK") + 12 :][:4] == bytes(4)


def test_every_encoding_converts(data):
    found, rejected = clips(data / "audio-encodings", rate=16_000, channels=1, format="flac")
    assert (len(found), rejected) == (13, {})
    assert {(blob.facts["format"], blob.facts["rate"], blob.facts["channels"]) for blob in found.values()} == {
        ("FLAC", 16_000, 1)
    }


def test_an_empty_clip_is_rejected_as_such_when_converting(tmp_path):
    soundfile.write(tmp_path / "1.wav", np.zeros(0), 8000)
    assert clips(tmp_path, format="flac") == ({}, {"1": "1.wav: the clip holds no sound"})
