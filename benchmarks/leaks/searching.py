"""This module runs both of our searches, in a fresh process so that the peak memory is theirs alone."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import combinations

import numpy as np

from benchmarks.near_duplicates import peak_bytes
from nra_writer.quality.duplicates.groups import Groups
from nra_writer.quality.duplicates.sample_stats import SampleStats
from nra_writer.quality.duplicates.thorough.search import ThoroughSearch

Pairs = list[tuple[int, int]]


def searched(all_stats: list[SampleStats]) -> tuple[dict[str, Pairs], dict, np.ndarray]:
    """Return the pairs in each search's groups, the cost, and each sample's first exact copy."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_run_both_searches, all_stats).result()


def _run_both_searches(all_stats: list[SampleStats]) -> tuple[dict[str, Pairs], dict, np.ndarray]:
    started = time.process_time()
    groups = Groups(all_stats)
    between = time.process_time()
    groups.join(pair[:2] for pair in ThoroughSearch(groups).copies())
    cost = {
        "samples": groups.table.samples,
        "default_cpu_seconds": between - started,
        "thorough_cpu_seconds": time.process_time() - between,
        "peak_bytes": peak_bytes(),
        "stats_bytes": sum(stats.path.stat().st_size for stats in all_stats),
        "lookalikes": len(groups.lookalikes),
    }
    pairs = {"default": _pairs(groups.fingerprint_firsts), "thorough": _pairs(groups.firsts)}
    return pairs, cost, groups.exact_firsts


def _pairs(firsts: np.ndarray) -> Pairs:
    """Return every pair of samples that share a group. `firsts` holds the first sample of each one's group."""
    order = np.argsort(firsts, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(firsts[order])) + 1)
    pairs: Pairs = []
    for group in groups:
        pairs += combinations(group.tolist(), 2)
    return pairs
