import json
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_runs_at_a_tiny_size_and_meets_the_targets_for_accuracy(data):
    sizes = ["--photos", "60", "--build", "10", "--rounds", "1", "--search", "5000"]
    command = [sys.executable, "-m", "benchmarks.near_duplicates", data / "food101", *sizes]
    results = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert len(results["accuracy"]) == 7
    for kind, scores in results["accuracy"].items():
        assert scores["recall"] >= 0.95, kind
        assert scores["precision"] >= 0.99, kind
    assert results["search"]["recall"] >= 0.9
    assert results["build"]["cpu_seconds"].keys() == {"with", "without", "added"}
