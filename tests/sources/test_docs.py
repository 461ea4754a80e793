"""The two pages about datasets and manifests, and the JSON Schema."""

import json
import os
import re
import subprocess
from pathlib import Path

import jsonschema
import pytest
import yaml
from PIL import Image

import nra_writer
from nra_writer.manifest import load_manifest
from nra_writer.manifest.json_schema import json_schema
from nra_writer.manifest.load import shipped_folder
from nra_writer.pipeline.run import pack_manifest
from tests.support.commands import NRA_PIPELINE
from tests.support.docs import PROJECT, snippets
from tests.support.hub_datasets import SAMPLES, fill_hub
from tests.support.sources import picture, write

SCHEMA = json.loads(json_schema())


def keys_of(definition, section=""):
    for name, rules in definition["properties"].items():
        inner = [option["$ref"] for option in rules.get("anyOf", [rules]) if "$ref" in option]
        if inner:
            yield from keys_of(SCHEMA["$defs"][inner[0].rpartition("/")[2]], f"{section}{name}.")
        else:
            yield section + name, rules.get("default")
        # A mapping by the user's own names, such as `columns`, has its values' keys listed too.
        for option in rules.get("anyOf", ()):
            values = option.get("additionalProperties") or {}
            for reference in (value["$ref"] for value in values.get("anyOf", ()) if "$ref" in value):
                yield from keys_of(SCHEMA["$defs"][reference.rpartition("/")[2]], f"{section}{name}.")


def test_the_reference_lists_every_key_with_its_default_and_no_other():
    listed, section = {}, ""
    for line in (PROJECT / "docs/manifests.md").read_text().splitlines():
        if heading := re.fullmatch(r"#+ `(.*)`", line):
            section = f"{heading[1]}."
        elif row := re.match(r"\| `(\w+)` \|[^|]*\| *(?:`(.*?)`|required)? *\|", line):
            listed[section + row[1]] = row[2] and yaml.safe_load(row[2])
    assert listed == {key: None if default == "" else default for key, default in keys_of(SCHEMA)}


def test_the_shipped_schema_is_current():
    advice = "run: python -m nra_writer.manifest.json_schema > manifests/manifest.schema.json"
    assert (shipped_folder() / "manifest.schema.json").read_text() == json_schema(), advice


def test_the_schema_passes_good_manifests_and_fails_bad_ones():
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    shipped = [path.read_text() for path in shipped_folder().glob("*.yaml")]
    assert len(shipped) == len(SAMPLES)
    for text in (*shipped, *snippets("manifests.md", "yaml"), "extends: pocket-rocket\nschedule: {active: true}"):
        jsonschema.validate(yaml.safe_load(text), SCHEMA)
    for text in (
        "name: a",
        "name: a b\nsource: {}",
        "name: a\nsource: {pth: x}",
        "name: a\nsource: {unit: word}",
        "name: a\nsource: {}\nschedule: {active: true}",
    ):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(text), SCHEMA)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos = {"photos/train/cat/1.jpg": picture(1, size=(600, 300)), "photos/val/dog/7.jpg": picture(2)}
    return write(tmp_path, {**photos, "data/reviews-1.csv": "Review,Stars,Who\ngood,5,x\nbad,1,y\n"})


def test_the_commands_and_the_code_run(home, hub, made_data, capsys):
    fill_hub(hub, made_data, home / "unused", ["minds14"])
    env = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    env |= {"PATH": f"{Path(NRA_PIPELINE).parent}{os.pathsep}{env['PATH']}", "PREFECT_HOME": str(home / "prefect")}
    done = subprocess.run(
        ["sh", "-ec", "".join(snippets("datasets.md", "sh"))], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(nra_writer.open("published/minds14-first20.enc.nra")) == 20
    assert len(nra_writer.open("published/minds14.enc.nra")) == SAMPLES["minds14"]
    assert (home / "shards/train-000000.tar").is_file()
    exec(snippets("datasets.md", "python")[0], {})
    assert capsys.readouterr().out == "train/cat/1 cat\n"


def test_the_manifests_do_what_they_say(home):
    def manifest(text):
        return load_manifest(write(home, {"m.yaml": text}) / "m.yaml")

    pack_manifest(manifest(snippets("datasets.md", "yaml")[0]), "small.nra")
    image = nra_writer.open("small.nra", decode=True)[0]["image"]
    assert (isinstance(image, Image.Image), image.size) == (True, (512, 256))
    reviews, smaller = map(manifest, snippets("manifests.md", "yaml"))
    pack_manifest(reviews, "reviews.nra")
    assert nra_writer.open("reviews.nra")[0] == {"__key__": "5/00000-000000", "text": "good", "stars": 5}
    assert (smaller.file_name, smaller.schedule, smaller.expect.labels) == ("food101-small.enc.nra", None, 101)
