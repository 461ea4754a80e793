"""What only a large archive sets off, with the thresholds lowered."""

import os
import random
import subprocess
import sys

import pytest

import nra_reader
import nra_writer
from nra_reader.reading import page_reader, page_spill, paged_index
from nra_writer.pipeline.coordinator import drafts
from nra_writer.pipeline.tasks import convert
from nra_writer.writer import output
from tests.support.archives import pack, write_shards
from tests.support.servers import serve_folder

SAMPLES = 3000
_VERIFY_IN_PROCESSES = """
import os, sys, nra_reader
from nra_reader.verification import block_checks, verifier
block_checks._BLOCKS_WORTH_PROCESSES, block_checks._PIECE_BYTES, verifier.usable_threads = 1, 3000, lambda: 2
forks = []
os.register_at_fork(after_in_parent=lambda: forks.append(1), after_in_child=lambda: sys.argv[2] and os._exit(1))
result = nra_reader.verify(sys.argv[1])
print(len(forks), len(result.problems), *result.damaged_samples)
"""


@pytest.mark.parametrize(("room", "fits"), [(1 << 20, True), (0, False)])
def test_an_index_too_large_for_memory_is_fetched_about_once(room, fits, tmp_path, monkeypatch):
    nra_writer.write(({"n": n} for n in range(SAMPLES)), tmp_path / "a.nra")
    monkeypatch.setattr(paged_index, "_KEPT_BYTES", 10_000)
    monkeypatch.setattr(page_reader, "_PAGES_A_SLICE", 16)
    monkeypatch.setattr(page_spill, "MAX_SPILL_BYTES", room)
    monkeypatch.setattr(page_spill, "_LEFT_FREE", 0)
    positions = random.Random(0).sample(range(SAMPLES), 300)
    expected = nra_reader.open(tmp_path / "a.nra").index.entries(positions)
    with serve_folder(tmp_path) as server, nra_reader.open(f"{server.url}/a.nra") as data:
        assert [data.index.entries([position])[0] for position in positions] == expected
        assert (len(server.requests) < 30) == fits
        for file, _ in data.index.pages._spill._files.values():
            os.pwrite(file.fileno(), bytes(100_000), 0)
        assert data.index.entries(positions) == expected


def test_a_large_first_part_becomes_its_volume_and_outlasts_a_failure(tmp_path, monkeypatch):
    write_shards(tmp_path / "source", range(2))
    pack(tmp_path / "source", tmp_path / "copied.nra")
    monkeypatch.setattr(drafts, "BUFFER_BYTES", 0)
    monkeypatch.setattr("nra_writer.pipeline.run._tidy_after_failure", lambda work, error: None)
    finish = output.Output.finish

    def fail_at_the_end(self, *arguments):
        finish(self, *arguments)
        self.append(bytes(2 << 20))
        raise MemoryError

    monkeypatch.setattr(output.Output, "finish", fail_at_the_end)
    with pytest.raises(MemoryError):
        pack(tmp_path / "source", tmp_path / "a.nra")
    monkeypatch.setattr(output.Output, "finish", finish)
    parts = {path.stat().st_ino for path in (tmp_path / ".a.nra.work").glob("**/*.blocks")}
    monkeypatch.delattr(convert, "PartWriter")
    pack(tmp_path / "source", tmp_path / "a.nra")
    written = (tmp_path / "a.nra").stat()
    assert (written.st_ino in parts, written.st_nlink) == (True, 1)
    assert (tmp_path / "a.nra").read_bytes() == (tmp_path / "copied.nra").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="it forks only where threads can be counted")
@pytest.mark.parametrize("children_die", ["", "yes"])
def test_verifying_in_processes_finds_damage(children_die, tmp_path):
    write_shards(tmp_path / "source", range(1))
    pack(tmp_path / "source", path := tmp_path / "a.nra")

    def verified():
        command = [sys.executable, "-c", _VERIFY_IN_PROCESSES, path, children_die]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    assert verified() == ["2", "0"]
    content = bytearray(path.read_bytes())
    content[nra_reader.open(path).index.entries([5])[0].files[0].extents[0].offset + 50] ^= 1
    path.write_bytes(content)
    assert verified() == ["2", "2", "s000/005"]
