"""What the default search costs: its share of a build, and a large search. `benchmarks.leaks` has its accuracy."""

import argparse
import json
import multiprocessing
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image, ImageOps

from benchmarks.corpus import photo_corpus
from benchmarks.leaks.edits import IMAGE_EDITS
from nra_reader.format.described import Described, DescribedFile
from nra_writer.quality.duplicates.fingerprint import BAND, HEAD, LEVELS
from nra_writer.quality.duplicates.groups import Groups
from nra_writer.quality.duplicates.orientation import ORIENTATIONS, oriented
from nra_writer.quality.duplicates.sample_stats import SampleStats, write_stats
from nra_writer.quality.media import image_facts

_IMAGES_A_VOLUME = 250_000
_PLANTED_EVERY = 100
# This head of a fingerprint holds the version, the contrast and the tints of a warm photo.
_WARM_HEAD = bytes([1, 70, 30, 226, 24, 230, 36, 220, 28, 228])


def planted_fingerprints(photos: list[Path]) -> dict[str, list[bytes]]:
    """Return the fingerprints of the photos, under "original", and those of their cropped copies."""
    found: dict[str, list[bytes]] = {"original": [], "2% cropped": []}
    for path in photos:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image).convert("RGB")
        found["original"].append(image_facts(path.read_bytes())["fingerprint"])
        cropped = IMAGE_EDITS["2% cropped"](upright, None)
        found["2% cropped"].append(image_facts(cropped)["fingerprint"])
    return found


def build_share(photos: Path, scratch: Path, rounds: int = 3) -> dict:
    """Time whole processes that pack `photos` with and without fingerprints and the search. Return the medians."""
    script = (
        "import sys, pathlib, nra_writer.pipeline.run as pack, nra_writer.manifest.load as load\n"
        "settings = {'name': 'photos', 'source': {'path': sys.argv[1]}, 'archive': {'key': sys.argv[2]}}\n"
        "settings['quality'] = {'fingerprints': sys.argv[4] == 'with'}\n"
        "pack.pack_manifest(load.parse_manifest(settings, 'benchmark'), pathlib.Path(sys.argv[3]))"
    )
    key = scratch / "benchmark.key"
    archive = scratch / "photos.nra"
    key.touch(0o600)
    key.write_text(random.randbytes(32).hex())
    runs: dict[str, list[tuple[float, float]]] = {"with": [], "without": []}
    for _ in range(rounds):
        for setting, times in runs.items():
            started = time.perf_counter()
            cpu_started = _children_seconds()
            subprocess.run([sys.executable, "-c", script, photos.resolve(), key, archive, setting], check=True)
            times.append((time.perf_counter() - started, _children_seconds() - cpu_started))
            archive.unlink()
    results = {}
    for column, unit in enumerate(("seconds", "cpu_seconds")):
        medians = {}
        for setting, times in runs.items():
            medians[setting] = statistics.median(run[column] for run in times)
        results[unit] = medians | {"added": medians["with"] / medians["without"] - 1}
    return results


def search(planted: dict[str, list[bytes]], images: int, scratch: Path) -> dict:
    """Search `images` fingerprints in a fresh process. One in a hundred is a cropped copy, the hardest kind.

    Each fingerprint blends three real photos, mirrored at random, so many share a photo or two and look alike.
    A copy is the same blend of those photos' cropped copies. Every other copy is also mirrored or turned.
    """
    originals = _in_all_orientations(planted["original"])
    cropped = _in_all_orientations(planted["2% cropped"])
    draw = np.random.default_rng(0)
    blends = draw.integers(len(originals), size=(images, 3), dtype=np.int32)
    copies = np.arange(_PLANTED_EVERY - 1, images, _PLANTED_EVERY)
    sources = draw.permutation(copies) - 1
    blends[copies] = blends[sources]
    paths = []
    for start in range(0, images, _IMAGES_A_VOLUME):
        fingerprints = []
        for first in range(start, min(start + _IMAGES_A_VOLUME, images), 10_000):
            batch = blends[first : first + 10_000]
            frequencies = originals[batch].sum(axis=1)
            copied = slice(_PLANTED_EVERY - 1, None, _PLANTED_EVERY)
            frequencies[copied] = cropped[batch[copied]].sum(axis=1)
            fingerprints += _fingerprints(frequencies, _WARM_HEAD)
        for row in range(2 * _PLANTED_EVERY - 1, len(fingerprints), 2 * _PLANTED_EVERY):
            upright = np.frombuffer(fingerprints[row], np.uint8)[None]
            fingerprints[row] = oriented(upright, draw.integers(1, ORIENTATIONS)).tobytes()
        paths.append(scratch / f"{start}.survey")
        _write_stats_file(paths[-1], fingerprints, start)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return {"images": images, **fresh.submit(_timed_search, paths, sources, copies).result()}


def _timed_search(paths: list[Path], sources: np.ndarray, copies: np.ndarray) -> dict:
    """Search the stats files, and return the cost and the share of `copies` that were grouped with their `sources`."""
    started = time.perf_counter()
    cpu_started = time.process_time()
    groups = Groups([SampleStats(path) for path in paths])
    counts = groups.counts()
    found = groups.firsts[sources] == groups.firsts[copies]
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "peak_bytes": peak_bytes(),
        "recall": {"upright": float(found[0::2].mean()), "mirrored or turned": float(found[1::2].mean())},
        "stats_bytes": sum(path.stat().st_size for path in paths),
        "other_matches": counts["redundant_samples"] - int(found.sum()),
    }


def _in_all_orientations(fingerprints: list[bytes]) -> np.ndarray:
    """Return each fingerprint's frequencies in all eight orientations."""
    packed = np.frombuffer(b"".join(one[HEAD:] for one in fingerprints), np.uint8)
    codes = np.stack([packed >> 4, packed & 15], axis=1)
    plain = LEVELS[codes].reshape(-1, BAND, BAND).astype(np.float32)
    flip = np.resize(np.float32([1, -1]), BAND)
    flipped = np.concatenate([plain, plain * flip, plain * flip[:, None], plain * flip * flip[:, None]])
    return np.concatenate([flipped, flipped.mT]).reshape(-1, BAND * BAND)


def _fingerprints(frequencies: np.ndarray, head: bytes) -> list[bytes]:
    """Return a fingerprint for each row of frequencies: `head`, and then the row scaled and rounded to 4-bit codes."""
    scaled = frequencies / np.sqrt(np.square(frequencies).mean(axis=1, keepdims=True))
    codes = np.zeros(scaled.shape, np.uint8)
    for step in (LEVELS[1:] + LEVELS[:-1]).astype(np.float32) / 2:
        codes += scaled > step
    return [head + row.tobytes() for row in codes[:, 0::2] << 4 | codes[:, 1::2]]


def _write_stats_file(path: Path, fingerprints: list[bytes], first: int) -> None:
    """Write a stats file with one image for each fingerprint. The samples are numbered from `first`."""
    digest = random.Random(first).randbytes
    files = (DescribedFile("image", "image", 1, digest(16), {"fingerprint": one}) for one in fingerprints)
    write_stats(path, (Described(str(number), "train", 0, [file]) for number, file in enumerate(files, first)))


def _children_seconds() -> float:
    """Return the CPU seconds that finished child processes have used."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def peak_bytes() -> int:
    """Return the peak resident memory of this process."""
    status = Path("/proc/self/status")
    # On Linux, `getrusage` would also count the process that started this one.
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", type=Path, help="a folder of distinct JPEG photos, in class folders")
    parser.add_argument("--photos", type=int, help="how many of them to blend fingerprints from (default: all)")
    parser.add_argument("--build", type=int, default=10_000, help="photos in the timed builds; 0 skips them")
    parser.add_argument("--rounds", type=int, default=3, help="how many times each build is run")
    parser.add_argument("--search", type=int, default=1_000_000, help="fingerprints to search; 0 skips it")
    options = parser.parse_args()
    photos = sorted(path for path in options.real.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not photos or 0 < options.search < 2 * _PLANTED_EVERY:
        parser.error(f"it needs JPEG photos in {options.real}, and {2 * _PLANTED_EVERY} or more fingerprints to search")
    # The timed processes get one BLAS thread, as they do under the command line.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    planted = planted_fingerprints(photos[: options.photos])
    with TemporaryDirectory() as folder:
        scratch = Path(folder)
        results = {"photos": len(planted["original"])}
        if options.build:
            corpus = photo_corpus(options.real, options.build, scratch)
            results["build"] = build_share(corpus, scratch, options.rounds)
        if options.search:
            results["search"] = search(planted, options.search, scratch)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
