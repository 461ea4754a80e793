"""The snippets of the README and of five reference pages, and every page's links.

The other reference pages are run beside the tests of their code.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nra_writer
from nra_writer.manifest import load_manifest
from nra_writer.pipeline.run import pack_manifest
from tests.conftest import TEST_KEY
from tests.promises.frozen import ARCHIVES, FIXTURES
from tests.support import drawings
from tests.support.docs import PROJECT, snippets
from tests.support.surveys import scene

PAGES = [*sorted(PROJECT.glob("*.md")), *sorted(PROJECT.glob("docs/*.md"))]


@pytest.fixture
def as_a_new_user(made_data, tmp_path):
    for path in sorted(made_data.glob("food101/*/b*/*"))[::4]:
        (folder := tmp_path / "photos" / path.parent.relative_to(made_data / "food101")).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copyfile(path, folder / path.name)
    (tmp_path / ".venv").symlink_to(sys.prefix)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("NRA_", "XDG_", "PREFECT_"))}
    environment = inherited | {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{os.defpath}"}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_readmes_example_runs_as_pasted(as_a_new_user):
    assert as_a_new_user("python", "-c", snippets("README.md", "python")[0]).count("64 (32, 32) ") == 4


def test_the_api_page_is_current():
    pytest.importorskip("torch")
    from tests.docs import api_page

    assert api_page.PAGE.read_text() == api_page.page(), "run: python -m tests.docs.api_page"


@pytest.mark.slow
def test_the_readme_from_a_folder_of_photos_to_a_report(as_a_new_user, tmp_path):
    assert snippets("README.md", "sh")[1].split("#")[0].split() == ["make", "run"]
    as_a_new_user("bash", "-ec", snippets("README.md", "sh")[0])
    assert "exact_groups" in (tmp_path / "published/catalogue.json").read_text()
    (report,) = re.findall(r"`(nra-pipeline report .*?)`", (PROJECT / "README.md").read_text())
    as_a_new_user("bash", "-ec", report)
    assert (tmp_path / "report.html").stat().st_size


def test_backing_up_and_sharing_a_key(as_a_new_user, tmp_path):
    for lines in snippets("security.md", "sh"):
        as_a_new_user("bash", "-ec", lines)
    assert (
        as_a_new_user("python", "-c", snippets("security.md", "python")[0] + "print(data.info.opaque_names)")
        == "True\n"
    )
    with pytest.raises(nra_writer.EncryptionKeyError):
        nra_writer.open(tmp_path / "photos.nra", key=tmp_path / "partner.key")


def test_the_page_on_writing(as_a_new_user, tmp_path):
    vectors, halves, squares = snippets("writing.md", "python")
    printed = as_a_new_user("python", "-c", vectors + halves)
    assert "float16 ['even', 'odd']" in printed
    assert "1,000 samples: 0 rejected, 0 skipped, 500 dropped" in printed
    (tmp_path / "squares.py").write_text(squares)
    (tmp_path / "squares.yaml").write_text(snippets("writing.md", "yaml")[0])
    pack_manifest(load_manifest(tmp_path / "squares.yaml"), tmp_path / "squares.nra")
    assert [sample["square"] for sample in nra_writer.open(tmp_path / "squares.nra")] == [n * n for n in range(250)]


def test_the_page_on_typed_fields(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    drawings.dataset(tmp_path / "coco", "coco")
    exec("\n".join(snippets("fields.md", "python")), page := {})
    assert "kite [240.0, 80.0, 320.0, 160.0]" in capsys.readouterr().out
    assert page["batch"]["objects"][0]["boxes"].tolist() in ([[384, 128, 512, 256]], [[128, 128, 256, 256]])
    assert nra_writer.open("kites.nra")[0]["objects"]["labels"].tolist() == [1]


def test_the_page_on_queries(tmp_path, monkeypatch):
    pytest.importorskip("duckdb")
    pytest.importorskip("polars")
    monkeypatch.chdir(tmp_path)
    photos = ({"image": scene(n, (60 + 10 * n, 40)), "label": n % 2} for n in range(5))
    nra_writer.write(photos, "photos.nra", split="train")
    exec(snippets("looking.md", "python")[0], page := {})
    assert page["counts"] == [("train", 0, 3), ("train", 1, 2)]
    assert page["wide"].column("width") == page["same"].column("width") == [90, 100]
    assert page["sizes"]["height"].tolist() == [40] * 5


def test_packing_in_volumes(as_a_new_user, tmp_path):
    as_a_new_user("bash", "-ec", snippets("scale.md", "sh")[0])
    assert len(list(tmp_path.glob("photos.volumes/*.nra"))) > 1


@pytest.mark.parametrize("name", ARCHIVES)
def test_the_format_pages_reader_agrees_with_ours(name):
    exec(snippets("format.md", "python")[0], page := {})
    path = FIXTURES / f"format-1/{name}.nra"
    theirs, ours = page["Reader"](path, bytes.fromhex(TEST_KEY)), nra_writer.open(path)
    files = {file_id: content for sample in ours for file_id, content in theirs.files(sample["__key__"]).items()}
    assert files == {file_id: ours.read_file(file_id) for file_id in ours.file_ids()} != {}


@pytest.mark.parametrize("name", ["grouped-plain", "grouped-encrypted", "grouped-keys"])
def test_the_format_pages_grouped_rows_agree_with_ours(name):
    exec("\n".join(snippets("format.md", "python")), page := {})
    reader = page["Reader"](path := FIXTURES / f"format-2/{name}.nra", bytes.fromhex(TEST_KEY))
    assert [row | {"__key__": key} for key, row in page["grouped_rows"](reader, "label")] == list(nra_writer.open(path))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], link
