"""Receipts and catalogues hold hashes of settings and shards. If one changed, finished work would be redone."""

import json
import shutil
from functools import partial

import pytest

from nra_writer import publish
from nra_writer.pipeline.coordinator.cuts import cuts_for
from nra_writer.publish.catalogue.provenance import provenance
from nra_writer.sources.changes import stamp_of
from tests.promises.frozen import FIXTURES
from tests.support.builds import Recorder, build, plan

FROZEN = FIXTURES / "hashes-1"
# The frozen archives show their names, unless their settings say otherwise.
VISIBLE_NAMES = {"opaque_names": False}
SOURCES = {
    "classes": {},
    "captions": {"source_keys": {"types": {"score": "int"}}, "archive": {"opaque_names": True}},
    "paths/table.csv": {"max_rejected": 5},
    "rows.csv": {"source_keys": {"label_names": ["no", "yes"], "rename": {"text": "review"}}},
    "rows.jsonl": {"source_keys": {"key": "id"}, "archive": {"encrypt": False, "drop_duplicates": "samples"}},
    "parquet": {"normalize": {"check": "header", "images": {"max_side": 8}}},
    "lines.txt": {"source_keys": {"unit": "line"}, "normalize": {"text": {"drop_blank": True}}},
    "shards": {"source_keys": {"label": "cls"}, "quality": {"leaks": "drop"}},
    "model": {},
}


@pytest.fixture
def sources(tmp_path, monkeypatch):
    # A checkout gives its files new times.
    monkeypatch.setattr(stamp_of, "__code__", (lambda status: status.st_size).__code__)
    shutil.copytree(FROZEN / "sources", tmp_path / "sources")
    (tmp_path / "sources/classes/train/ant/gone.bmp").symlink_to("nowhere")
    return tmp_path / "sources"


def hashes_of(planned):
    record = provenance(planned)
    return {
        "parts": [order.signature for order in planned.tasks],
        "whole volume": cuts_for(planned, planned.tasks).signature(range(len(planned.tasks))),
        "recipe": record.recipe,
        "source_version": record.source_version,
        "source_id": record.source_id,
    }


@pytest.mark.parametrize("name", SOURCES)
def test_the_hashes_are_those_of_the_first_release(name, sources, tmp_path):
    frozen = json.loads((FROZEN / "hashes.json").read_text())
    sections = SOURCES[name] | {"archive": VISIBLE_NAMES | SOURCES[name].get("archive", {})}
    assert hashes_of(plan(sources / name, tmp_path, **sections)) == frozen[name]


def test_a_frozen_catalogue_is_up_to_date(sources, tmp_path):
    target = publish.open_target(shutil.copytree(FROZEN / "target", tmp_path / "target"))
    planned = partial(plan, sources / "paths/table.csv", tmp_path)
    assert publish.already_published(planned(max_rejected=5, archive=VISIBLE_NAMES), target)
    assert not publish.already_published(planned(max_rejected=6, archive=VISIBLE_NAMES), target)
    assert not publish.already_published(planned(max_rejected=5), target)


def test_the_frozen_receipt_of_a_whole_archive_is_up_to_date(sources, tmp_path):
    shutil.copytree(FROZEN / "volumes", tmp_path / "work/volumes")
    build(sources / "classes", tmp_path, steps := Recorder(), archive=VISIBLE_NAMES)
    assert (steps.did("convert"), steps.did("assemble"), steps.did("check")) == ([], [], ["volume 0"])
