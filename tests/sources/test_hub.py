from types import SimpleNamespace

import pytest

from nra_reader.errors import SourceError, TransientError, UsageError
from nra_writer.pipeline.run import pack_manifest
from nra_writer.sources import list_source
from tests.support.hub import STRANGER_TOKEN
from tests.support.hub_datasets import card, parquet, tar
from tests.support.sources import listed, manifest_for, picture, read

CONVERSION = "refs/convert/parquet"
FEATURES = {"text": "string", "label": ["no", "yes"]}


def table(*texts):
    return parquet([{"text": text, "label": len(text) % 2} for text in texts], FEATURES)


@pytest.fixture
def repo(hub):
    configs = {name: {"train": f"{name}/train-*", "extra": f"{name}/more-*"} for name in ("en", "de")}
    files = {
        f"{name}/{part}.parquet": table(f"{name} {part}")
        for name in configs
        for part in ("train-0", "train-1", "more-0")
    }
    hub.add_repo("me/data", {"README.md": card(configs, FEATURES), **files})
    return "hf://datasets/me/data"


def test_a_config_has_its_splits_and_label_names_and_is_listed_without_its_files(hub, repo):
    hub.page_size = 2
    listing = listed(repo, config="de")
    assert [(shard.name, shard.split) for shard in listing.shards] == [
        ("de/train-0.parquet", "train"),
        ("de/train-1.parquet", "train"),
        ("de/more-0.parquet", "extra"),
    ]
    assert (listing.commit, listing.origin) == (hub.head("me/data"), f"{repo} (de)")
    assert listing.features == {"label": {"type": "label", "names": ["no", "yes"]}}
    assert not [request for request in hub.requests if request.path.endswith(".parquet")]
    assert read(repo, config="de", splits=["extra"]).values == {
        "extra/yes/00000-000000": {"text": "de more-0", "label": 1}
    }


def test_a_missing_or_wrong_config_lists_the_right_ones(repo):
    with pytest.raises(UsageError, match=r"has several configs \(it has: en, de\)"):
        listed(repo)
    with pytest.raises(UsageError, match=r'no config "fr" \(it has: en, de\)'):
        listed(repo, config="fr")


def test_the_branch_is_followed_unless_pinned_and_versions_follow_files_not_commits(hub, repo):
    first = listed(repo, config="en")
    hub.commit("me/data", {"en/train-1.parquet": table("new")})
    second = listed(repo, config="en")
    assert second.commit != first.commit
    assert [a.version == b.version for a, b in zip(first.shards, second.shards, strict=True)] == [True, False, True]
    assert list_source(manifest_for(repo, config="en").source, commit=first.commit) == first
    assert listed(f"{repo}@{first.commit}", config="en") == listed(repo, config="en", revision=first.commit) == first


def add_conversion(hub, names):
    """Add a dataset that a script makes, and the Hub's conversion of it. Each file's one row is its name."""
    hub.add_repo("me/old", {"old.py": b"raise SystemExit"})
    files = {f"{name}.parquet": table(name) for name in names}
    return hub.commit("me/old", {"old.py": None, **files}, branch=CONVERSION)


def test_the_hubs_conversion_is_read_one_config_at_a_time(hub):
    commit = add_conversion(hub, ["de/train/0000", "en/extra/0000", "en/train-part0/9999", "en/train-part1/0000"])
    for path, revision in ((f"@{CONVERSION}", None), ("", CONVERSION), ("", commit)):
        address = f"hf://datasets/me/old{path}"
        rows = read(address, config="en", revision=revision).values
        assert {key: row["text"] for key, row in rows.items()} == {
            "extra/yes/00000-000000": "en/extra/0000",
            "train/yes/00000-000000": "en/train-part0/9999",
            "train/yes/00001-000000": "en/train-part1/0000",
        }
        with pytest.raises(UsageError, match=r"has several configs \(it has: de, en\)"):
            listed(address, revision=revision)
        with pytest.raises(UsageError, match=r'no config "fr" \(it has: de, en\)'):
            listed(address, config="fr", revision=revision)


def test_a_partial_conversion_is_not_taken_for_the_whole(hub):
    add_conversion(hub, ["plain_text/partial-train/0000", "plain_text/test/0000"])
    address = f"hf://datasets/me/old@{CONVERSION}"
    with pytest.raises(SourceError, match='only the start of the split "train"') as refused:
        listed(address)
    assert [row["text"] for row in read(address, splits=["test"]).rows] == ["plain_text/test/0000"]
    start_alone = str(refused.value).split()[-1].removesuffix(".")
    assert [row["text"] for row in read(start_alone).rows] == ["plain_text/partial-train/0000"]


def test_a_pinned_repo_with_the_split_first_is_no_conversion(hub):
    commit = hub.add_repo("me/other", {f"{split}/en/0000.parquet": table(split) for split in ("train", "test")})
    assert [shard.split for shard in listed("hf://datasets/me/other", revision=commit).shards] == ["train", "test"]


def test_files_can_be_named_directly(hub, repo):
    def names(path):
        return [shard.name for shard in listed(path).shards]

    assert names(f"{repo}/*/more-*") == ["de/more-0.parquet", "en/more-0.parquet"]
    assert names(f"{repo}/en/train-{{0..1}}.parquet") == ["en/train-0.parquet", "en/train-1.parquet"]
    assert len(listed(f"{repo}/en", split="all").shards) == 3
    assert names(f"{hub.url}/datasets/me/data/blob/main/en/more-0.parquet") == ["en/more-0.parquet"]
    for path, message in (
        ("en/train-{0..2}.parquet", "train-2"),
        ("*.tar", r"matches \*\.tar"),
        ("fr/*", "/fr: .* no such file or folder"),
    ):
        with pytest.raises(SourceError, match=message):
            listed(f"{repo}/{path}")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"train.csv": b"a,b\n007,x\n"}, {"train/00000-000000": {"a": "007", "b": "x"}}),
        (
            {
                "README.md": card({"default": {"test": "t.csv"}}, {"A": "int64", "b": ["x", "y"]}),
                "t.csv": b"A,b\n7,y\n",
            },
            {"test/y/00000-000000": {"a": 7, "b": 1}},
        ),
        ({"data.json": b'[{"a": 1}]'}, {"train/00000-000000": {"a": 1}}),
        ({"test.txt": b"a\nb\n"}, {"test/00000-000000": {"text": "a"}, "test/00000-000001": {"text": "b"}}),
        ({"0.tar": tar([("1.txt", b"x")])}, {"0/1": {"txt": b"x"}}),
        (
            {"train/cat/1.jpg": picture(1), "test/dog/1.jpg": picture(2)},
            {"train/cat/1": {"image": picture(1), "label": 0}, "test/dog/1": {"image": picture(2), "label": 1}},
        ),
        (
            {"1.jpg": picture(1), "2.jpg": picture(2), "metadata.csv": b"file_name,text\n1.jpg,one\n2.jpg,two\n"},
            {"1": {"image": picture(1), "text": "one"}, "2": {"image": picture(2), "text": "two"}},
        ),
    ],
    ids=["csv", "typed csv", "json", "text", "tars", "class folders", "metadata"],
)
def test_datasets_in_other_layouts(hub, files, expected):
    hub.add_repo("me/other", files)
    assert read("hf://datasets/me/other").values == expected


def test_a_local_folder_of_the_repos_name_is_not_mistaken_for_it(hub, tmp_path, monkeypatch):
    hub.add_repo("me/other", {"train.csv": b"a,b\nhub,x\n"})
    (tmp_path / "me/other").mkdir(parents=True)
    (tmp_path / "me/other/train.csv").write_text("a,b\nlocal,x\n")
    monkeypatch.chdir(tmp_path)
    assert read("hf://datasets/me/other").rows == [{"a": "hub", "b": "x"}]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"other.py": b"raise SystemExit", "a.csv": b"a\n1\n"}, "scripts are never run"),
        ({"README.md": b"# Nothing"}, "cannot lay out me/other.*Name its files"),
        ({"README.md": card({"default": {"train": "gone/*"}}), "a.csv": b"a\n1\n"}, "me/other.*Name its files"),
        ({"README.md": b"---\nconfigs: 5\n---\n", "a.csv": b"a\n1\n"}, "cannot lay out me/other"),
    ],
    ids=["a script", "no data", "a stale card", "a malformed card"],
)
def test_a_dataset_that_cannot_be_laid_out_says_what_to_do(hub, files, message):
    hub.add_repo("me/other", files)
    with pytest.raises(SourceError, match=f"(?s){message}"):
        listed("hf://datasets/me/other")


@pytest.mark.parametrize("token", [None, STRANGER_TOKEN])
@pytest.mark.parametrize("closed", [{"private": True}, {"gated": True}, None], ids=["private", "gated", "missing"])
def test_a_closed_repo_is_named_with_the_token_to_set(hub, monkeypatch, waits, closed, token):
    if closed:
        hub.add_repo("me/closed", {"train.parquet": table("x")}, **closed)
    hub.patch(monkeypatch, token=token)
    with pytest.raises(SourceError, match=r"me/closed.*HF_TOKEN"):
        read("hf://datasets/me/closed")
    assert not waits


def test_a_wrong_revision_and_wrong_mixtures_are_named(repo, tmp_path):
    with pytest.raises(SourceError, match='no branch, tag or commit "v9"'):
        listed(repo, revision="v9")
    with pytest.raises(UsageError, match="one repo at one revision"):
        listed([repo, tmp_path])
    with pytest.raises(UsageError, match="another"):
        listed(f"{repo}@a", revision="b")


@pytest.mark.parametrize("fault", [503, "reset", "html"])
def test_a_listing_outlasts_a_passing_fault_and_gives_up_on_a_lasting_one(hub, repo, waits, fault):
    hub.fail("info", fault)
    assert len(listed(f"{repo}/en", split="all").shards) == 3
    hub.fail("info", fault, times=None)
    with pytest.raises(TransientError, match="me/data could not be fetched"):
        listed(f"{repo}/en")


def test_a_trial_does_not_fetch_everything_and_downloads_are_deleted(hub, tmp_path):
    hub.add_repo("me/many", {f"{n:02d}.tar": tar([(f"{row}.txt", b"%d" % n) for row in range(10)]) for n in range(30)})
    manifest = manifest_for("hf://datasets/me/many/*.tar", {"run": {"workers": 1}})
    assert pack_manifest(manifest, tmp_path / "out.nra", limit=15).samples == 15
    assert len(hub.seen("resolve")) < 10
    assert [path.name for path in tmp_path.iterdir()] == ["out.nra"]


@pytest.mark.parametrize("cached", [False, True], ids=["nothing cached", "an older copy cached"])
@pytest.mark.parametrize("fault", [503, "reset"])
def test_an_outage_while_datasets_reads_the_card_is_transient(hub, repo, waits, monkeypatch, fault, cached):
    import datasets

    hub.patch(monkeypatch)
    if cached:
        datasets.load_dataset("me/data", "en", revision=hub.head("me/data"))
    hub.commit("me/data", {"README.md": card({"en": {"train": "en/more-*"}}, FEATURES)})
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=waits.append))
    monkeypatch.setenv("NRA_RETRIES", "1")
    outage = hub.fail("resolve", fault, times=None)
    with pytest.raises(TransientError, match="me/data"):
        listed(repo, config="en")
    hub.faults.remove(outage)
    assert [shard.name for shard in listed(repo, config="en").shards] == ["en/more-0.parquet"]
