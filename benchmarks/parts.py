"""What reading a part of a large file costs, from an encrypted archive at a URL: python -m benchmarks.parts

It measures the bytes fetched for speech segments and video clips, and the time, bytes and memory of loading GPT-2 over
a simulated link of 2 Gbit/s. tensorizer is measured too, if it can be imported.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from bisect import bisect_right
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from shutil import copyfileobj
from urllib.request import urlopen

import av
import numpy as np

import nra_reader
import nra_writer
from benchmarks.link import Link

RATE = 16_000
ENCODERS = {"wav": "pcm_s16le", "flac": "flac", "mp3": "libmp3lame", "opus": "libopus"}
SEGMENT_SECONDS = {"A word": 0.4, "A sentence": 10}
READS = 50
FRAME_RATE = 25
MEGABITS = 2000
TENSORIZER_KEY = bytes(range(32))


def write_recording(path: Path, minutes: int) -> None:
    """Write noise that swells and fades as speech does, in the format that the path's extension names."""
    chance = np.random.default_rng(0)
    swell = np.abs(np.sin(np.arange(60 * RATE) / 1500))
    with av.open(path, "w") as container:
        track = container.add_stream(ENCODERS[path.suffix[1:]], RATE, layout="mono")
        track.bit_rate = 48_000
        for minute in range(minutes):
            sound = (chance.normal(0, 1000, len(swell)) * swell).astype(np.int16)
            frame = av.AudioFrame.from_ndarray(sound[None], "s16", "mono")
            frame.rate = RATE
            frame.pts = minute * len(swell)
            container.mux(track.encode(frame))
        container.mux(track.encode(None))


def segments(folder: Path, minutes: int) -> None:
    """Print the bytes that a segment fetches, beside its own share of the recording and the largest block."""
    print("| Recording | Segment | Its span, kB | Fetched, kB: mean (most) | Largest block, kB | An index page, kB |")
    print("|---|---|---:|---:|---:|---:|")
    for extension in ENCODERS:
        source = folder / extension
        source.mkdir()
        recording = source / f"talk.{extension}"
        write_recording(recording, minutes)
        starts = np.random.default_rng(1).uniform(0, 60 * minutes - 10, READS).round(2).tolist()
        rows = [
            {"audio_filepath": recording.name, "offset": start, "duration": seconds}
            for seconds in SEGMENT_SECONDS.values()
            for start in starts
        ]
        (source / "manifest.json").write_text("\n".join(map(json.dumps, rows)))
        nra_writer.pack(source, folder / f"{extension}.nra")
        size = recording.stat().st_size
        with Link(folder, megabits=MEGABITS, round_trip=0.001) as link:
            data = nra_reader.open(f"{link.url}/{extension}.nra", decode=True)
            before = link.counts()
            (entry,) = data.select([0]).entries()
            page = (link.counts() - before).bytes
            block = max(extent.stored_size for extent in entry.files[0].extents)
            list(data.select(range(len(data))).entries())
            for number, (name, seconds) in enumerate(SEGMENT_SECONDS.items()):
                fetched = []
                for position in range(number * READS, (number + 1) * READS):
                    before = link.counts()
                    data[position]
                    fetched.append((link.counts() - before).bytes / 1000)
                print(
                    f"| {extension.upper()}, {size / 1e6:.0f} MB | {name}, {seconds} s | "
                    f"{size * seconds / 60_000 / minutes:.0f} | {statistics.mean(fetched):.0f} ({max(fetched):.0f}) | "
                    f"{block / 1000:.0f} | {page / 1000:.0f} |"
                )


def write_video(path: Path, minutes: int) -> None:
    """Write H.264 of a drifting pattern, with a keyframe every two seconds."""
    chance = np.random.default_rng(0)
    with av.open(path, "w") as container:
        options = {"preset": "ultrafast", "g": str(2 * FRAME_RATE), "bf": "2", "sc_threshold": "0", "crf": "18"}
        track = container.add_stream("libx264", FRAME_RATE, options, width=96, height=64)
        for second in range(60 * minutes):
            pattern = chance.integers(0, 256, (96, 96 + FRAME_RATE), np.uint8)
            for step in range(FRAME_RATE):
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pattern[:, step : step + 96]), "yuv420p")
                frame.pts = second * FRAME_RATE + step
                frame.time_base = Fraction(1, FRAME_RATE)
                container.mux(track.encode(frame))
        container.mux(track.encode(None))


def keyframe_groups(path: Path) -> tuple[list[float], list[int]]:
    """Return the time at which each of a video's keyframe groups starts, and its bytes."""
    starts, sizes = [], []
    with av.open(path) as container:
        for packet in container.demux(video=0):
            if packet.is_keyframe:
                starts.append(float(packet.pts * packet.time_base))
                sizes.append(0)
            sizes[-1] += packet.size
    return starts, sizes


def video(folder: Path, minutes: int) -> None:
    """Print the bytes that a clip of two seconds fetches, beside those of the keyframe groups that it touches."""
    from nra_reader.training import Loader, VideoClips
    from nra_reader.training.batches import EpochSamples

    print("| Video | Both indexes, once, kB | Its groups, kB | Fetched, kB | Fetched over groups: mean (most) |")
    print("|---|---:|---:|---:|---:|")
    for extension in ("mp4", "mkv"):
        source = folder / extension
        source.mkdir()
        path = source / f"film.{extension}"
        write_video(path, minutes)
        nra_writer.pack(source, folder / f"{extension}.nra", check="header")
        starts, sizes = keyframe_groups(path)
        clips = VideoClips(8, 32, seconds=2, places="random")
        fetched, needed = [], []
        with Link(folder, megabits=MEGABITS, round_trip=0.001) as link:
            loader = Loader(nra_reader.open(f"{link.url}/{extension}.nra"), 1, collate_fn=clips)
            with loader.data[0]["video"].opened_video():
                indexes = link.counts().bytes
            for epoch in range(READS):
                (seed,) = clips.stacker.crop_seeds(EpochSamples([{"__key__": "film"}], (0, epoch)), [None])
                first, *_, last = clips.stacker.times(seed, 0, 60 * minutes)
                needed.append(sum(sizes[bisect_right(starts, first) - 1 : bisect_right(starts, last)]))
                before = link.counts()
                list(loader)
                fetched.append((link.counts() - before).bytes)
        ratios = np.divide(fetched, needed)
        print(
            f"| {extension.upper()}, {path.stat().st_size / 1e6:.0f} MB | {indexes / 1000:,.0f} | "
            f"{np.mean(needed) / 1000:.0f} | {np.mean(fetched) / 1000:.0f} | {ratios.mean():.1f} ({ratios.max():.1f}) |"
        )


def memory_of_process(figure: str) -> int:
    """Return one of Linux's figures for this process's memory, in bytes: VmRSS now, or VmHWM at its peak."""
    return 1024 * int(re.search(rf"{figure}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def load_weights(how: str, url: str) -> None:
    """Load GPT-2's tensors in one way, and print the seconds and how far the process's peak memory rose, as JSON."""
    import safetensors.torch
    import torch

    # No way's imports are timed.
    import nra_reader.reading.tensors
    import nra_reader.storage.http.storage

    if how == "tensorizer":
        import tensorizer

    memory = memory_of_process("VmRSS")
    started = time.perf_counter()
    if how == "to_torch":
        state = nra_reader.open(f"{url}/gpt2.nra").tensors.to_torch()
    elif how == "tensorizer":
        encryption = tensorizer.DecryptionParams.from_key(TENSORIZER_KEY)
        state = dict(tensorizer.TensorDeserializer(f"{url}/gpt2.tensors", device="cpu", encryption=encryption))
    else:
        with urlopen(f"{url}/model.safetensors") as answer, tempfile.NamedTemporaryFile() as file:
            copyfileobj(answer, file, 1 << 20)
            file.flush()
            # The file is mapped, so its tensors are only in memory once they have been copied.
            state = {name: torch.clone(tensor) for name, tensor in safetensors.torch.load_file(file.name).items()}
    seconds = time.perf_counter() - started
    risen = memory_of_process("VmHWM") - memory
    print(json.dumps({"seconds": seconds, "memory": risen, "size": sum(tensor.nbytes for tensor in state.values())}))


def weights(folder: Path, repeats: int) -> None:
    """Print the median time, the share of the link, the bytes and the memory of each way to load GPT-2."""
    from huggingface_hub import snapshot_download

    model = Path(snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"]))
    nra_writer.pack(model, folder / "gpt2.nra")
    (folder / "model.safetensors").symlink_to(model / "model.safetensors")
    ways = ["to_torch", "safetensors"]
    if find_spec("tensorizer"):
        subprocess.run([sys.executable, "-m", __spec__.name, "--serialize", folder], check=True)
        ways.append("tensorizer")
    print("| Loaded by | Seconds | Share of the link | Fetched, MB | Requests | Peak memory over the tensors, MB |")
    print("|---|---:|---:|---:|---:|---:|")
    with Link(folder, megabits=MEGABITS) as link:
        for how in ways:
            runs = []
            for _ in range(repeats):
                before = link.counts()
                command = [sys.executable, "-m", __spec__.name, "--load", how, link.url]
                runs.append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
                counts = link.counts() - before
            seconds = statistics.median(run["seconds"] for run in runs)
            memory = max(run["memory"] - run["size"] for run in runs)
            print(
                f"| {how} | {seconds:.2f} | {counts.bytes / seconds / link.bytes_per_second:.0%} | "
                f"{counts.bytes / 1e6:.0f} | {counts.requests} | {memory / 1e6:.0f} |"
            )


def serialize(folder: Path) -> None:
    """Write GPT-2 in tensorizer's encrypted format."""
    import safetensors.torch
    import tensorizer

    encryption = tensorizer.EncryptionParams(TENSORIZER_KEY)
    serializer = tensorizer.TensorSerializer(folder / "gpt2.tensors", encryption=encryption)
    serializer.write_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    serializer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["segments", "video", "weights"])
    parser.add_argument("--minutes", type=int, default=60, help="the length of each recording and video")
    parser.add_argument("--repeats", type=int, default=5, help="how often the weights are loaded in each way")
    # Each way of loading runs in a process of its own, so that its peak memory is its own.
    parser.add_argument("--load", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--serialize", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["NRA_ENCRYPTION_KEY"] = bytes(range(32)).hex()
    if options.load:
        load_weights(*options.load)
    elif options.serialize:
        serialize(options.serialize)
    else:
        for measure, amount in ((weights, options.repeats), (segments, options.minutes), (video, options.minutes)):
            if options.only in (None, measure.__name__):
                with tempfile.TemporaryDirectory() as folder:
                    measure(Path(folder), amount)
                print()


if __name__ == "__main__":
    main()
