import io
import pickle
import random
import sys
from bisect import bisect_right

import av
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import nra_reader
import nra_writer
from nra_reader.errors import ArchiveError, UsageError
from nra_reader.media.video_check import check_video
from nra_reader.media.videos import open_video
from nra_writer.export.files import extract_files
from nra_writer.quality.report import make_report, render_html
from nra_writer.writer import chunking
from tests.support import clips
from tests.support.archives import pack, write_files
from tests.support.videos import KINDS, ffmpeg_frames, video

torch = pytest.importorskip("torch")
from nra_reader.training import DataLoader, Loader, VideoClips, mix  # noqa: E402

UNCHANGED = {"mean": [0, 0, 0], "std": [1, 1, 1]}


def packed(tmp_path, files, spans=(), **sections):
    if spans:
        rows = ["file_name,start,end", *(",".join(map(str, row)) for row in spans)]
        files = files | {"metadata.csv": "\n".join(rows).encode()}
        sections["source_keys"] = {"segments": {"start": "start", "end": "end"}}
    pack(write_files(tmp_path / "in", files), tmp_path / "a.nra", **{"normalize": {}} | sections)
    return nra_reader.open(tmp_path / "a.nra")


def pixels_of(batch):
    return (batch["video"] * 255).round().byte().movedim(2, -1).numpy()


def shown_at(content, times):
    starts, frames = ffmpeg_frames(content)
    return np.stack([frames[max(bisect_right(starts, time + 0.0006) - 1, 0)] for time in times])


@pytest.mark.parametrize("check", ["header", "decode"])
def test_a_build_records_each_videos_facts_and_rejects_empty_and_cut_ones(tmp_path, check):
    files = {f"whole {kind}.{KINDS[kind][0]}": video(kind) for kind in KINDS}
    bad = {name.replace("whole", "cut"): content[: len(content) * 2 // 3] for name, content in files.items()}
    # An MPEG stream states no length.
    del bad["cut mpg.mpg"]
    bad |= {"empty.mp4": b"", "page.mp4": b"<html>Not found</html>", "list.mp4": b"#EXTM3U\n#EXTINF:1,\nother.mp4\n"}
    source_keys = {"files": "{id}.*"}
    data = packed(tmp_path, files | bad, normalize={"check": check}, max_rejected=99, source_keys=source_keys)
    assert sorted(data.file_ids()) == sorted(files)
    reasons = {reason.partition(":")[0]: reason for _, _, reason in data.rejects()}
    assert reasons.keys() == bad.keys()
    assert all("cut short" in reasons[name] for name in bad if name.startswith("cut"))
    assert data.features["video"]["type"] == "video"
    assert set(data.column("codec")) == {"h264", "vp8", "mpeg4", "mpeg2video"}
    assert set(zip(data.column("width"), data.column("height"), strict=True)) == {(64, 48)}
    assert data.column("duration") == pytest.approx([4] * len(files), abs=0.09)
    assert data.column("rate") == pytest.approx([25] * len(files), abs=0.6)
    assert nra_reader.open(tmp_path / "a.nra", decode=True)["whole mp4"]["video"] == video("mp4")


def test_a_program_may_give_videos_as_bytes_and_one_with_only_sound_is_kept(tmp_path):
    nra_writer.write([{"video": video(kind)} for kind in ("mp4", "webm", "avi")], tmp_path / "b.nra", workers=1)
    assert nra_reader.open(tmp_path / "b.nra").column("format") == ["MP4", "MATROSKA", "AVI"]
    data = packed(tmp_path, {"a.mp4": clips.compressed("m4a")})
    assert data.features["video"]["type"] == "binary"


def test_without_av_a_build_says_so_before_it_starts(tmp_path, monkeypatch):
    files = {"a.mp4": video()}
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UsageError, match=r"Checking the videos of in.*needs av"):
        packed(tmp_path, files)


@pytest.mark.parametrize(("kind", "is_variable"), [*((kind, False) for kind in KINDS), ("mp4", True), ("webm", True)])
def test_seeking_gives_the_frames_that_ffmpeg_shows_at_those_times(kind, is_variable):
    content = video(kind, is_variable=is_variable)
    chance = random.Random(kind)
    starts, frames = ffmpeg_frames(content)
    if KINDS[kind][0] == "avi":
        assert starts == [number / 25 for number in range(len(frames))]
    with open_video(io.BytesIO(content)) as opened:
        assert opened.duration() == pytest.approx(check_video(content, decode=False)["duration"])
        for _ in range(12):
            times = sorted(chance.choice([chance.uniform(0, 6), chance.choice(starts)]) for _ in range(3))
            for time, frame in zip(times, opened.frames_at(times), strict=True):
                expected = frames[max(bisect_right(starts, time + 0.0006) - 1, 0)]
                np.testing.assert_array_equal(frame.to_ndarray(format="rgb24"), expected, f"at {time} s")


@pytest.mark.parametrize(("rotation", "mirrored"), [(0, False), (90, False), (180, False), (-90, False), (0, True)])
def test_even_clips_of_a_phones_video_are_upright_and_even_in_time(tmp_path, rotation, mirrored):
    content = video(is_variable=True, rotation=rotation, mirrored=mirrored)
    data = packed(tmp_path, {"a.mp4": content})
    (duration,) = data.column("duration")
    expected = np.rot90(shown_at(content, (np.arange(6) + 0.5) * duration / 6), rotation // 90, axes=(1, 2))
    size = expected.shape[1:3]
    assert (data.column("height")[0], data.column("width")[0]) == size
    collate = VideoClips(6, size, **UNCHANGED)
    (batch,) = Loader(data, 1, collate_fn=collate)
    np.testing.assert_array_equal(pixels_of(batch)[0], expected[:, :, ::-1] if mirrored else expected)
    assert torch.equal(collate([data[0]])["video"], batch["video"])


def test_random_clips_depend_only_on_the_sample_and_the_epoch(tmp_path):
    data = packed(tmp_path, {f"{'ab'[n % 2]}/{n}.mp4": video(seed=100 * n) for n in range(4)})
    collate = VideoClips(3, 16, seconds=1, places="random", crop="random", flip=True)

    def clips_of(batches):
        return {key: clip for batch in batches for key, clip in zip(batch["__key__"], batch["video"], strict=True)}

    loader = Loader(data, 4, collate_fn=collate)
    (batch,) = loader
    assert (batch["video"].shape, sorted(batch["label"].tolist())) == ((4, 3, 3, 16, 16), [0, 0, 1, 1])
    first, second = clips_of([batch]), clips_of(loader)
    by_ranks = clips_of(
        batch for rank in (0, 1) for batch in Loader(data, 1, collate_fn=collate, rank=rank, world_size=2)
    )
    mixed = clips_of(DataLoader(mix([data.select([0, 1]), data.select([2, 3])]), 3, collate_fn=collate))
    for key, clip in first.items():
        assert torch.equal(clip, by_ranks[key])
        assert torch.equal(clip, mixed[key])
        assert not torch.equal(clip, second[key])
    assert "StoredVideo" in repr(pickle.loads(pickle.dumps(loader.data))[0]["video"])
    assert isinstance(data[0]["video"], bytes)


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_a_clip_fetches_little_more_than_its_keyframe_groups_and_the_index_once(tmp_path, server, monkeypatch, kind):
    # The video is small, and so are its chunks: about a second each, as those of an hour's video are.
    monkeypatch.setattr("nra_writer.writer.part._LARGEST_WHOLE", {"video": 0})
    content = video(kind, frames=1500)
    monkeypatch.setattr(chunking, "_RECORDINGS", {"video": (1024, 64)})
    packed(tmp_path, {f"a.{kind}": content}, normalize={"check": "header"})
    data = nra_reader.open(f"{server.url}/a.nra")
    loader = Loader(data, 1, collate_fn=VideoClips(4, 16, seconds=2, places="random"))
    list(loader)
    for _ in range(5):
        server.requests.clear()
        list(loader)
        # Two seconds touch at least two groups, of a second each.
        assert server.bytes_sent < 3 * 2 * len(content) / 60


def test_a_segment_of_video_gives_only_its_own_frames_and_sound(tmp_path):
    content = video(has_sound=True, rotation=90)
    data = packed(tmp_path, {"a.mp4": content}, [("a.mp4", 1.5, 2.5), ("a.mp4", 3, 4), ("a.mp4", 3, 9)], max_rejected=9)
    assert data.column("duration") == [1, 1]
    assert "lies outside its recording of 4 s" in next(data.rejects())[2]
    (batch,) = Loader(data, 2, shuffle=False, collate_fn=VideoClips(4, (64, 48), **UNCHANGED))
    for clip, start in zip(pixels_of(batch), (1.5, 3), strict=True):
        np.testing.assert_array_equal(clip, np.rot90(shown_at(content, start + np.arange(0.125, 1, 0.25)), axes=(1, 2)))

    extract_files(data, tmp_path / "out")
    cut = (tmp_path / "out/a.mp4").read_bytes()
    assert cut == nra_reader.open(tmp_path / "a.nra", decode=True)[0]["video"]
    times, frames = ffmpeg_frames(cut)
    assert len(frames) == 26
    assert np.abs(np.stack(frames) - shown_at(content, 1.5 + np.array(times)).astype(int)).mean() < 4
    with av.open(io.BytesIO(cut)) as container:
        assert float(container.streams.video[0].duration * container.streams.video[0].time_base) == 1
        assert next(container.decode(video=0)).rotation == 90
    sound, rate = clips.ffmpeg_sound(cut)
    assert np.flatnonzero(np.abs(sound) > 0.2)[0] / rate == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize(("encoder", "pixel_format"), [("png", "rgb24"), ("libx264rgb", "rgb24"), ("qtrle", "argb")])
def test_a_segment_of_a_video_in_rgb_keeps_its_colours(tmp_path, encoder, pixel_format):
    green = np.full((48, 64, 3), (20, 200, 40), np.uint8)
    file = io.BytesIO()
    with av.open(file, "w", "mov") as container:
        track = container.add_stream(encoder, 25, width=64, height=48, pix_fmt=pixel_format)
        for _ in range(10):
            container.mux(track.encode(av.VideoFrame.from_ndarray(green)))
        container.mux(track.encode(None))
    data = packed(tmp_path, {"a.mov": file.getvalue()}, [("a.mov", 0.1, 0.3)])
    _, frames = ffmpeg_frames(data[0]["video"])
    assert np.abs(np.stack(frames) - green.astype(int)).max() <= 3


def test_a_query_gets_a_videos_facts_as_they_were_recorded(tmp_path):
    data = packed(tmp_path, {"a.mp4": video(is_variable=True)})
    (row,) = pa.table(data).to_pylist()
    assert row["video.codec"] == "h264"
    assert row["video.rate"] == data.column("rate")[0] != round(row["video.rate"])


def test_to_datasets_gives_a_videos_bytes_and_a_segment_cut_out(tmp_path):
    data = packed(tmp_path, {"a.mp4": video()}, [("a.mp4", 0, 4), ("a.mp4", 1, 2)])
    whole, segment = data.to_datasets(shuffle=False)
    assert whole["video"]["bytes"] == video()
    assert len(ffmpeg_frames(segment["video"]["bytes"])[1]) == 25


@pytest.mark.slow
def test_workers_give_the_same_clips_and_another_video_as_its_bytes(tmp_path, server):
    nra_writer.write([{"video": video(seed=n), "depth": video()} for n in range(2)], tmp_path / "a.nra", workers=1)
    data = nra_reader.open(f"{server.url}/a.nra")
    collate = VideoClips(2, 16, places="random", videos="video")
    (here,), (in_worker,) = (Loader(data, 2, collate_fn=collate, num_workers=workers) for workers in (0, 1))
    assert torch.equal(here["video"], in_worker["video"])
    assert in_worker["depth"] == [video()] * 2


def test_the_report_shows_a_strip_of_frames(tmp_path):
    report = make_report(packed(tmp_path, {"a.mp4": video()}))
    (part,) = report.gallery[0].parts
    strip = np.asarray(Image.open(io.BytesIO(part.image)), int)
    assert np.abs(strip - np.hstack(shown_at(video(), [0.5, 1.5, 2.5, 3.5]))).mean() < 20
    assert 'class="strip"' in render_html(report)


def test_what_is_no_video_is_refused_by_name():
    with pytest.raises(ArchiveError, match="'video' of sample 'a' is not a valid video"):
        VideoClips()([{"__key__": "a", "video": b"no video"}])
    with pytest.raises(UsageError, match="finds 0 fields of videos"):
        VideoClips()([{"text": "a"}])
    with pytest.raises(UsageError, match="'video' of sample 'b' is missing"):
        VideoClips(1, 8)([{"__key__": "a", "video": video()}, {"__key__": "b", "video": None}])
    with pytest.raises(UsageError, match="seconds is 0"):
        VideoClips(seconds=0)
