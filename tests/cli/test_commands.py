"""What the commands print, and how they fail."""

import os
import subprocess
import sys

import pytest

import nra_writer
from nra_flows import cli
from tests.support.archives import pack, photo, write_files
from tests.support.commands import NRA_PIPELINE, run, run_json

FILES = {"cat/1.jpg": photo(1), "cat/2.jpg": photo(1), "dog/\x1b[2J\n.jpg": photo(3), ".DS_Store": b"x"}


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "in", FILES)


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def test_pack_prints_its_counts_as_one_json_object(source, tmp_path):
    counts = run_json("pack", source, "-o", tmp_path / "a.nra", "--check", "none")
    assert [counts[name] for name in ("samples", "rejected", "skipped", "duplicates")] == [3, 0, 1, 1]
    assert (counts["source_bytes"], counts["archive_bytes"]) == (3 * 2004, (tmp_path / "a.nra").stat().st_size)
    assert listing(tmp_path) == ["a.nra", "in"]


def test_pack_hides_the_names_of_an_encrypted_archive_unless_told_not_to(source, tmp_path):
    for flags, hidden in (([], True), (["--no-opaque-names"], False), (["--no-encrypt"], False)):
        done = run("pack", source, "-o", tmp_path / "a.nra", "--check", "none", *flags)
        assert nra_writer.open(tmp_path / "a.nra").info.opaque_names == hidden
        assert "3 samples: 0 rejected, 1 skipped" in done.stdout


def test_an_archive_inside_its_own_source_is_not_packed_into_itself(source):
    first = pack(source, source / "a.nra")
    assert pack(source, source / "a.nra").samples == first.samples == 3


def test_secrets_beside_the_data_are_skipped(source, tmp_path):
    secrets = {".env": b"HF_TOKEN=x", "cat/team.key": b"ab" * 32, "prod.env": b"x"}
    write_files(source, secrets | {"slides.key": b"PK" * 20_000})
    summary = pack(source, tmp_path / "a.nra")
    assert summary.skipped == 5
    assert "Left out as keys or tokens: .env, cat/team.key, prod.env." in str(summary)
    # A presentation is no key, and is left out only as a file that lies outside the classes.
    assert "Left out: slides.key." in str(summary)


def test_the_function_takes_the_commands_options(tmp_path):
    write_files(tmp_path, {"notes.txt": "caf\xe9\nthé\n".encode("latin-1")})
    error = run("pack", "notes.txt", "-o", "a.nra", "--unit", "line", status=1, cwd=tmp_path).stderr
    assert "With `pack`, source.encoding is --encoding" in error
    nra_writer.pack(tmp_path / "notes.txt", tmp_path / "a.nra", unit="line", encoding="latin-1", split="test")
    assert [sample["text"] for sample in nra_writer.open(tmp_path / "a.nra", split="test")] == ["café", "thé"]


def test_ls_and_info_keep_names_as_text(source, tmp_path):
    pack(source, tmp_path / "a.nra")
    assert run("ls", tmp_path / "a.nra").stdout.splitlines() == ["cat/1.jpg", "cat/2.jpg", r"dog/\x1b[2J\x0a.jpg"]
    assert [file["id"] for file in run_json("ls", tmp_path / "a.nra")["files"]] == list(FILES)[:3]
    info = run_json("info", tmp_path / "a.nra")
    assert (info["samples"], info["duplicates"], info["features"]["label"]["names"]) == (3, 1, ["cat", "dog"])
    assert info["block_bytes"] + info["index_bytes"] + info["manifest_bytes"] == (tmp_path / "a.nra").stat().st_size


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is not an NRA archive: it is empty"),
        (b"PK\x03\x04" * 100, "does not start with `NRA`"),
        (b"<!DOCTYPE html><html>", "it is a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (None, "No such file"),
        (20, "is cut short"),
        (100, "is cut short"),
        (-1, "is cut short"),
    ],
)
def test_a_file_that_is_no_whole_archive(source, tmp_path, content, said):
    pack(source, tmp_path / "whole.nra")
    if content is not None:
        whole = (tmp_path / "whole.nra").read_bytes()
        (tmp_path / "a.nra").write_bytes(content if isinstance(content, bytes) else whole[:content])
    for command in ("verify", "info"):
        error = run(command, tmp_path / "a.nra", status=1).stderr
        assert said in error
        assert str(tmp_path / "a.nra") in error
        assert len(error.splitlines()) == 1


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["empty"], 1, "is empty"),
        (["in", "--volume-size", "big"], 2, "'big' is not a size"),
        (["in", "--max-rejected", "most"], 2, "no limit on rejected samples"),
        (["in", "--no-encrypt", "--opaque-names"], 2, "hide nothing in a plain archive"),
        (["in", "--key", "absent"], 1, "absent.key cannot be read"),
        (["in", "--key", ""], 2, "name is empty"),
        (["in", "--max-rejected", "0"], 1, "past the limit of 0"),
        (["in", "--workers", "0"], 2, "--workers"),
    ],
)
def test_a_failed_pack_leaves_the_earlier_archive(source, tmp_path, arguments, status, said):
    (tmp_path / "empty").mkdir()
    nra_writer.write([{"n": 1}], tmp_path / "a.nra", workers=1)
    earlier = (tmp_path / "a.nra").read_bytes()
    assert said in run("pack", *arguments, "-o", "a.nra", status=status, cwd=tmp_path).stderr
    assert (tmp_path / "a.nra").read_bytes() == earlier
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize("output", ["in/cat/1.jpg", "in", "hf://datasets/me/x/a.nra", "pipe.nra"])
def test_pack_writes_over_nothing_but_an_archive(source, tmp_path, output):
    os.mkfifo(tmp_path / "pipe.nra")
    assert output in run("pack", "in", "-o", output, "--check", "none", status=2, cwd=tmp_path).stderr
    assert (listing(tmp_path), (source / "cat/1.jpg").read_bytes()) == (["in", "pipe.nra"], photo(1))


@pytest.mark.parametrize("name", ["~draft.nra", "caf\udce9.nra"], ids=ascii)
def test_an_odd_name_for_the_archive(source, tmp_path, name):
    assert run_json("pack", "in", "-o", name, "--check", "none", cwd=tmp_path)["archive"] == name
    assert run_json("verify", name, cwd=tmp_path)["ok"]


def test_a_failure_is_one_json_object_too(tmp_path):
    assert "a.nra" in run_json("info", tmp_path / "a.nra", status=1)["error"]


def test_a_bad_manifest_exits_with_2(tmp_path):
    (tmp_path / "m.yaml").write_text("name: x\nsorce: {path: in}\n")
    assert (
        "m.yaml: unknown key `sorce`. Did you mean `source`?" in run("build", "m.yaml", status=2, cwd=tmp_path).stderr
    )


def test_settings_come_from_a_dot_env_file_unless_the_environment_has_them(source, tmp_path):
    nra_writer.pack(source, tmp_path / "a.nra", key="cd" * 32, check="none")
    (tmp_path / ".env").write_bytes(f"# mine\r\nNRA_WORK=café\r\nNRA_ENCRYPTION_KEY={'cd' * 32}\r\n".encode("utf-16"))
    run("ls", "a.nra", cwd=tmp_path, env={"NRA_ENCRYPTION_KEY": None, "LC_ALL": "C", "PYTHONUTF8": 0})
    assert "wrong key" in run("ls", "a.nra", cwd=tmp_path, status=1).stderr


def test_a_dot_env_file_sets_only_our_own_kinds_of_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    (tmp_path / ".env").write_text("NRA_WORK=w\nhttps_proxy=p\nPYTHONPATH=x\nLD_PRELOAD=x\n")
    cli._load_settings(tmp_path / ".env")
    assert os.environ == {"NRA_WORK": "w", "https_proxy": "p"}


def test_a_reader_that_stops_early_is_no_error(tmp_path):
    pack(write_files(tmp_path / "in", {f"{n:0200}.bin": b"" for n in range(2000)}), tmp_path / "a.nra")
    done = subprocess.run(
        ["sh", "-c", '"$0" ls "$1" | head -n 1', NRA_PIPELINE, tmp_path / "a.nra"], capture_output=True
    )
    assert (len(done.stdout.splitlines()), done.stderr) == (1, b"")


def test_help_loads_none_of_the_heavy_libraries():
    script = (
        "import sys, nra_flows.cli; nra_flows.cli.app(['--help'], standalone_mode=False);"
        "sys.exit(sorted({'prefect', 'datasets', 'pyarrow', 'torch', 'numpy', 'PIL'} & set(sys.modules)) or None)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "pack" in done.stdout
