"""The commands, a real kill, and the page on editing."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nra_writer
from tests.support.archives import write_files
from tests.support.commands import NRA_PIPELINE, run, run_json
from tests.support.docs import snippets
from tests.support.edits import by_key, info_of, read, write_photos
from tests.support.running import wait_for
from tests.support.sources import require_real_hub

SLOW_COLUMN = """
import os, time
def size(samples):
    with open("calls", "a") as file:
        file.write("." * len(samples))
    while os.path.getsize("calls") > 8 and not os.path.exists("go"):
        time.sleep(0.01)
    return [len(sample["image"]) for sample in samples]
"""


def test_a_killed_edit_changes_nothing_and_resumes(photos, tmp_path):
    write_files(tmp_path, {"slow.py": SLOW_COLUMN.encode()})
    command = ["edit", photos, "--column", "size=slow:size", "--batch-size", 1, "--workers", 1, "--drop", "test/cat/0"]
    before = read(photos)
    calls = tmp_path / "calls"
    with subprocess.Popen([NRA_PIPELINE, *map(str, command)], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: calls.exists() and calls.stat().st_size > 8, "the ninth call")
        assert "Another build is using" in run("edit", photos, "--drop", "test/cat/1", status=1).stderr
        process.send_signal(signal.SIGKILL)
    assert read(photos) == before
    (tmp_path / "go").touch()
    summary = run_json(*command, cwd=tmp_path)
    assert (summary["samples"], summary["removed"], summary["computed"]) == (11, 1, {"size": 11})
    assert calls.stat().st_size < 9 + 11
    assert all(sample["size"] == len(sample["image"]) for sample in read(photos))


def test_the_page_on_editing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    write_photos(tmp_path / "photos")
    exec(snippets("edits.md", "python")[0], {})
    assert "'label': 1, 'size': " in capsys.readouterr().out
    write_photos(tmp_path / "photos-2027-01-04", [7], [""])
    write_files(tmp_path, {"labels.csv": b"__key__,label\ntest/dog/0,cat\n", "drop.txt": b"test/dog/1\n"})
    subprocess.run(["bash", "-ec", snippets("edits.md", "sh")[0]], check=True, capture_output=True)
    samples = by_key("photos.nra")
    assert (len(samples), samples["test/dog/0"]["label"], info_of("photos.nra").layers) == (12, 0, 0)


@pytest.mark.timeout(900)
def test_the_recipe_embeds_real_photos_and_then_only_the_new_ones(data, tmp_path):
    require_real_hub()
    photos = sorted(data.glob("food101/*/*/*.jpg"))[::37][:9]

    def build(new_photos, *options):
        for photo in new_photos:
            (folder := tmp_path / "food/train" / photo.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(photo, folder)
        return run("build", "food.yaml", *options, cwd=tmp_path, env={"PREFECT_HOME": tmp_path / "prefect"}).stdout

    (tmp_path / "models.py").write_text(snippets("edits.md", "python")[1])
    (tmp_path / "food.yaml").write_text(snippets("edits.md", "yaml")[0])
    assert "Column embedding: 6 computed, 0 known already" in build(photos[:6])
    first = by_key(address := tmp_path / "published/food.enc.nra")
    assert "Column embedding: 3 computed, 6 known already" in build(photos[6:], "--dask", "local")
    assert all(by_key(address)[key] == sample for key, sample in first.items())

    exec(snippets("edits.md", "python")[1], page := {})
    samples = list(nra_writer.open(address, decode=True))
    expected = page["Embed"]("cpu")(samples).numpy()
    np.testing.assert_allclose([sample["embedding"] for sample in samples], expected, atol=1e-3)
