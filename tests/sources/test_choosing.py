"""Choosing among readings on the command line, and keeping to the one that a build has recorded."""

import json
import os
import pty
import subprocess

import pytest

import nra_writer
from nra_writer import SourceError, UsageError
from nra_writer.manifest import load_manifest
from tests.support import commands
from tests.support.commands import NRA_PIPELINE
from tests.support.sources import picture, write

PAIRS = {f"{side}/{n}.jpg": picture(n + 3 * k) for k, side in enumerate(("input", "target")) for n in range(3)}
PETS = {"cat/1.jpg": picture(1), "dog/1.jpg": picture(2)}


def test_a_refusal_offers_readings_that_pack_and_init_take(tmp_path):
    source, output = write(tmp_path / "in", PAIRS), tmp_path / "a.nra"
    refused = commands.run("pack", source, "-o", output, "--json", status=1)
    readings = json.loads(refused.stdout)["readings"]
    assert readings[0]["files"] == {"input": "input/{id}.jpg", "target": "target/{id}.jpg"}
    for words in ("1. 3 samples", "input input/0.jpg, target target/0.jpg", "2. 6 samples", "classes input, target"):
        assert words in refused.stderr
    assert not output.exists()
    printed = commands.run("pack", source, "-o", output, "--reading", "2").stdout
    assert "Classes: input, target.\nOne sample: image input/0.jpg, label input." in printed
    write(tmp_path, {"m.yaml": commands.run("init", source, "--reading", "1").stdout})
    assert load_manifest(tmp_path / "m.yaml").source.files == readings[0]["files"]
    with pytest.raises(UsageError, match="no reading 9"):
        nra_writer.pack(source, output, reading=9)


def test_patterns_are_given_on_the_command_line(tmp_path):
    patterns = ["--files", "noisy=input/{id}.jpg", "--files", "clean=target/{id}.jpg"]
    commands.run("pack", write(tmp_path / "in", PAIRS), "-o", tmp_path / "a.nra", *patterns)
    expected = {"__key__": "input/1", "noisy": PAIRS["input/1.jpg"], "clean": PAIRS["target/1.jpg"]}
    assert nra_writer.open(tmp_path / "a.nra")[1] == expected


@pytest.mark.parametrize(("answer", "samples"), [(b"1\n", 3), (b"2\n", 6), (b"\n", None)])
def test_on_a_terminal_pack_asks(tmp_path, answer, samples):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer)
    command = [NRA_PIPELINE, "pack", write(tmp_path / "in", PAIRS), "-o", tmp_path / "a.nra"]
    done = subprocess.run(command, stdin=terminal, stderr=terminal, stdout=subprocess.PIPE, timeout=120)
    assert b"Which reading?" in os.read(keyboard, 1 << 16) + done.stdout
    os.close(keyboard)
    os.close(terminal)
    assert (len(nra_writer.open(tmp_path / "a.nra")) if done.returncode == 0 else None) == samples


@pytest.mark.parametrize(
    "more",
    [
        {"labels.csv": "file,label\ncat/1.jpg,lynx\ndog/1.jpg,wolf\n"},
        {"cat/1.txt": "a caption", "dog/1.txt": "another"},
        {"cat/1_mask.png": picture(3, "PNG"), "dog/1_mask.png": picture(4, "PNG")},
    ],
    ids=" ".join,
)
def test_pack_stops_where_it_would_read_the_source_in_another_way(tmp_path, more):
    source, output = write(tmp_path / "in", PETS), tmp_path / "a.nra"
    nra_writer.pack(source, output)
    write(source, {"emu/1.png": picture(5, "PNG"), "cat/2.jpg": picture(6), "README.md": "Pets"})
    assert nra_writer.pack(source, output).samples == 4
    before = output.read_bytes()
    with pytest.raises(SourceError, match=r"(?s)in another way.*Before: .*Now: ") as refusal:
        nra_writer.pack(write(source, more), output)
    assert (output.read_bytes(), refusal.value.readings[0]["files"]) == (before, {"image": "{label}/{id}.*"})
    assert nra_writer.pack(source, output, force=True).samples == 4
    assert nra_writer.pack(source, output).samples == 4


@pytest.mark.parametrize("export", ["parquet", "webdataset"])
def test_an_export_comes_back_with_its_keys_splits_and_classes(tmp_path, export):
    names = ["train/7/a.b.jpg", "train/3/1.jpg", "test.v2/3/1.jpg", "test.v2/7/2.jpg"]
    source = write(tmp_path / "in", {name: picture(number) for number, name in enumerate(names)})
    nra_writer.pack(source, tmp_path / "a.nra", files="{split}/{label}/{id}.jpg", split_values={"test.v2": "test.v2"})
    commands.run("extract", tmp_path / "a.nra", "-o", tmp_path / "out", "--format", export)
    nra_writer.pack(tmp_path / "out", tmp_path / "b.nra")

    def contents(path):
        data = nra_writer.open(path)
        return data.features["label"]["names"], {
            split: [
                (one["__key__"], one["label"], one.get("image") or one["jpg"])
                for one in nra_writer.open(path, split=split)
            ]
            for split in data.info.splits
        }

    assert contents(tmp_path / "b.nra") == contents(tmp_path / "a.nra")
