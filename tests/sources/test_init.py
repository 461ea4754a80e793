import re

import pytest
from msgspec.structs import replace

from nra_writer.manifest import load_manifest
from nra_writer.sources import list_source
from nra_writer.sources.starter import starter_manifest
from tests.support import commands, hub_datasets
from tests.support.sources import listed, manifest_for, picture, write


def loaded(text, tmp_path):
    (tmp_path / "saved").mkdir(exist_ok=True)
    (tmp_path / "saved/m.yaml").write_text(text, "utf-8")
    return load_manifest(tmp_path / "saved/m.yaml")


def uncommented(text):
    return re.sub(r"(?m)^( *)# ( *[a-z_]+:)", r"\1\2", text)


def test_the_command_prints_a_manifest_that_works_from_anywhere(tmp_path):
    name = 'My "photos": #1 \x85é'
    write(tmp_path / name, {"train/cat\nname: x/1.jpg": picture(1), "val/dog/1.jpg": picture(2)})
    text = commands.run("init", name, cwd=tmp_path).stdout
    manifest = loaded(text, tmp_path)
    assert (manifest.name, manifest.source.kind, manifest.archive.hides_names) == ("my-photos-1", "folder", True)
    assert replace(list_source(manifest.source), reading=b"") == replace(listed(tmp_path / name), reading=b"")
    assert '"label" has 2 classes' in text
    assert commands.run_json("init", name, "--name", "007", cwd=tmp_path)["manifest"].count('name: "007"') == 1
    assert "does not exist" in commands.run("init", tmp_path / "nothing", status=2).stderr


@pytest.mark.parametrize(
    ("path", "kind", "shown"),
    [
        ("speech", "folder", "rate: 16000"),
        ("wikitext", "text", 'unit: "line"'),
        ("parquet/spoken-digits.parquet", "table", '"audio" (audio)'),
        ("webdataset/image{1..4}.tar", "webdataset", '"jpg" (image)'),
        ("stock-archives/appended.nra", "archive", "kind: archive"),
    ],
)
def test_each_kind_gets_a_manifest_whose_comments_are_valid_settings(data, tmp_path, path, kind, shown):
    text = starter_manifest(manifest_for(data / path).source, reading=1)
    assert shown in text
    assert list_source(loaded(text, tmp_path).source).shards[0].kind == kind
    assert loaded(uncommented(text), tmp_path).schedule.cron == "0 3 * * 0"


def test_columns_that_look_like_numbers_are_only_suggested(tmp_path):
    source = write(tmp_path, {"a.csv": "zip,n,x\n007,1,1.5\n120,,2\n"}) / "a.csv"
    text = starter_manifest(manifest_for(source).source)
    assert loaded(text, tmp_path).source.types is None
    assert loaded(uncommented(text), tmp_path).source.types == {"n": "int", "x": "float"}


def test_a_public_dataset_is_described_without_a_download(hub, made_data, tmp_path):
    hub_datasets.fill_hub(hub, made_data, tmp_path / "manifests", ["minds14"])
    text = starter_manifest(manifest_for("hf://datasets/PolyAI/minds14", config="de-DE").source)
    manifest = loaded(text, tmp_path)
    assert (manifest.name, manifest.source.config, manifest.archive.hides_names) == ("minds14", "de-DE", True)
    assert '"audio" (audio)' in text
    assert loaded(uncommented(text), tmp_path).source.revision == hub.head("PolyAI/minds14")
    assert not hub.seen("download")
