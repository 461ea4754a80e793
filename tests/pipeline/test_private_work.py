"""Work on a disk is closed to other users, and a sealed work file opens only as it was written."""

import io
import os
import random
import stat

import pytest

import nra_writer
from nra_reader.format.crypto import TAG_BYTES, FailedCheck
from nra_reader.format.keys import Key
from nra_writer.pipeline.state.places import locked
from nra_writer.pipeline.state.sealing import PIECE_BYTES, content_size, seal, unseal
from tests.support.archives import photo, write_files
from tests.support.commands import run

KEY = Key(bytes(range(32)))


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_an_open_work_folder_is_closed_when_a_build_takes_it(tmp_path):
    (work := tmp_path / "work").mkdir(0o755)
    with locked(work):
        assert mode(work) == 0o700


def test_packs_remarks_and_a_report_are_private_and_the_archive_is_not(tmp_path):
    source = write_files(tmp_path / "source", {"fine.txt": b"words", "broken.jpg": photo(0)})
    archive = tmp_path / "new" / "a.nra"
    assert nra_writer.pack([source], archive, max_rejected=1).rejected == 1
    (remarks,) = archive.parent.rglob("remarks.jsonl")
    assert [mode(path) for path in (remarks.parent, archive.parent, archive)] == [0o700, 0o755, 0o644]
    (report := tmp_path / "report.html").write_text("An earlier one, which anyone could read.")
    run("report", archive, "-o", report)
    assert mode(report) == 0o600


def sealed(content):
    seal(io.BytesIO(content), output := io.BytesIO(), KEY, "parts/a")
    return output.getvalue()


def opened(stored, key=KEY, name="parts/a"):
    unseal(io.BytesIO(stored), output := io.BytesIO(), key, name)
    return output.getvalue()


@pytest.mark.parametrize("size", [0, 1, PIECE_BYTES - 1, PIECE_BYTES, 2 * PIECE_BYTES + 1])
def test_a_sealed_file_gives_its_content_and_its_size(size):
    content = random.Random(size).randbytes(size)
    stored = sealed(content)
    assert (opened(stored), content_size(len(stored))) == (content, size)
    assert sealed(content) != stored


def test_a_sealed_file_that_is_changed_cut_or_renamed_does_not_open():
    stored = sealed(bytes(PIECE_BYTES))
    for attempt in (
        lambda: opened(stored[:-TAG_BYTES]),
        lambda: opened(stored + b"more"),
        lambda: opened(stored[:100] + bytes([stored[100] ^ 1]) + stored[101:]),
        lambda: opened(stored, name="parts/b"),
        lambda: opened(stored, key=Key(bytes(range(1, 33)))),
    ):
        with pytest.raises(FailedCheck):
            attempt()
