from pathlib import Path

import pytest

from nra_writer import UsageError
from nra_writer.manifest import load_manifest
from nra_writer.manifest.load import available

CLEAN = (
    "name: pets\nsource:\n  path: /data/pets\n  revision: 007\narchive:\n  encrypt: false\nexpect:\n  samples: 1000\n"
)


def load(tmp_path, content):
    (tmp_path / "m.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_manifest(tmp_path / "m.yaml")


def test_a_value_is_what_its_key_wants_and_never_a_guess(tmp_path):
    manifest = load(
        tmp_path, "name: 2024\nsource: {path: /x, revision: 007, label_names: [no, 1e3, 1.10]}\ncredit: on\n"
    )
    assert (manifest.name, manifest.source.revision, manifest.credit) == ("2024", "007", "on")
    assert manifest.source.label_names == ["no", "1e3", "1.10"]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", " \t\n").encode("utf-8-sig"),
        CLEAN.replace("false", "No").replace("1000", "1,000"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("1000", '"1000"').replace("false", "'false'"),
        "---\n" + CLEAN + "normalize:\n  # check: none\n",
    ],
    ids=["windows", "trailing blanks", "as spoken", "from a web page", "quoted", "empty section"],
)
def test_a_manifest_as_people_save_it(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (CLEAN.replace("encrypt", "encrpyt"), "unknown key `archive.encrpyt`. Did you mean `archive.encrypt`?"),
        (CLEAN + "encrypt: true\n", "Did you mean `archive.encrypt`?"),
        (CLEAN + "name: again\n", "line 9: `name` is given twice"),
        (CLEAN.replace("1000", "many"), "at expect.samples: Expected `int | null`, got `str`"),
        (CLEAN + "normalize: {check: all}\n", "`normalize.check` cannot be 'all'. Choose one of: decode, header, none"),
        (
            CLEAN.replace("  path", "\tpath"),
            "line 3: found character '\\t' that cannot start any token (indent with spaces",
        ),
        (CLEAN.replace("name: pets", "name: ../pets"), "at name"),
        (CLEAN.replace("name: pets\n", ""), "missing key `name`"),
        (CLEAN.replace("encrypt: false", "volume_size: huge"), "'huge' is not a size"),
        (CLEAN.encode() + b"credit: caf\xe9\n", "is not valid utf-8"),
        ("", "holds no `key: value` lines"),
        ("a: " + "[" * 5000, "nested more than 64 deep"),
        ("a: &a [*a]", "nested more than 64 deep"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "aliases repeat too much",
        ),
        ("#" * 2_000_000, "is over 1.0 MB"),
        (CLEAN.replace("/data/pets", '"C:\\0data"'), "is a NUL"),
        ("extends: m.yaml\n", "names no other manifest"),
    ],
    ids=lambda value: "" if len(value) > 60 else None,
)
def test_a_bad_manifest_is_refused_with_its_file_and_cause(tmp_path, content, said):
    with pytest.raises(UsageError) as error:
        load(tmp_path, content)
    assert str(error.value).startswith(str(tmp_path / "m.yaml"))
    assert said in str(error.value)


def test_a_tag_runs_nothing(tmp_path):
    manifest = load(tmp_path, CLEAN + "credit: !!python/name:os.system ''\n")
    assert manifest.credit == ""


@pytest.mark.parametrize("line", ["  key: {key}\n", "  key: {key}: [\n", "  encrypt: {key}\n"])
def test_a_key_pasted_into_a_manifest_is_refused_and_not_repeated(tmp_path, line):
    with pytest.raises(UsageError) as error:
        load(tmp_path, CLEAN.replace("  encrypt: false\n", line.format(key="ab" * 32)))
    assert "abab" not in str(error.value)


def test_paths_count_from_the_manifest_and_addresses_stay(tmp_path):
    manifest = load(tmp_path, "name: x\nsource: {path: [photos, ~/more, 'hf://datasets/a/b']}\npublish: {to: out}\n")
    assert manifest.source.paths == [str(tmp_path / "photos"), str(Path.home() / "more"), "hf://datasets/a/b"]
    assert manifest.publish.to == str(tmp_path / "out")


def test_a_users_manifest_hides_and_extends_the_shipped_one(tmp_path, monkeypatch):
    shipped = load_manifest("food101")
    (tmp_path / "food101.yaml").write_text("extends: food101\nexpect: {samples: 5, splits: null}\n")
    monkeypatch.setenv("NRA_MANIFESTS", str(tmp_path))
    mine = load_manifest("food101")
    assert available()["food101"] == tmp_path / "food101.yaml"
    assert (mine.source, mine.expect.samples, mine.expect.splits) == (shipped.source, 5, None)
    assert mine.expect.labels == shipped.expect.labels


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(UsageError, match=r"no manifest named 'food-101'.*Did you mean food101\?"):
        load_manifest("food-101")
