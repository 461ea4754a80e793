"""The stand-in, as the unmodified clients see it. Every other test of the Hub rests on this."""

import hashlib
import io

import httpx2
import pytest
from huggingface_hub import CommitOperationAdd, HfApi, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from tests.support.hub import READ_TOKEN, STRANGER_TOKEN, HubStandIn

BINARY = bytes(range(256)) * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HubStandIn(tmp_path / "hub", page_size=2, part_size=4000) as hub:
        hub.patch(monkeypatch)
        yield hub


def test_a_model_is_listed_in_pages_and_downloaded_from_another_origin(hub):
    hub.add_repo("me/model", {"model.safetensors": BINARY, "a/b/c.json": b"{}", "d.txt": b"d"}, repo_type="model")
    paths = [entry.path for entry in HfApi().list_repo_tree("me/model", recursive=True)]
    assert sorted(paths) == [".gitattributes", "a", "a/b", "a/b/c.json", "d.txt", "model.safetensors"]
    assert len(hub.seen("tree")) == 3
    for name, content in (("model.safetensors", BINARY), ("a/b/c.json", b"{}")):
        with open(hf_hub_download("me/model", name), "rb") as file:
            assert file.read() == content
    assert [(request.signed, request.token) for request in hub.seen("download")] == [(True, None)]


def test_signed_urls_serve_ranges_until_they_expire(hub):
    hub.add_repo("me/data", {"a.tar": BINARY})
    found = get_hf_file_metadata(hf_hub_url("me/data", "a.tar", repo_type="dataset"))
    assert (found.etag, found.size) == (hashlib.sha256(BINARY).hexdigest(), len(BINARY))
    assert httpx2.get(found.location, headers={"Range": "bytes=5-9"}).content == BINARY[5:10]
    hub.expire_urls()
    assert httpx2.get(found.location).status_code == 403


def test_private_and_gated_repos_need_a_member(hub):
    hub.add_repo("me/private", {"a.txt": b"a"}, private=True)
    hub.add_repo("me/gated", {"a.txt": b"a"}, gated=True)
    for token in (False, STRANGER_TOKEN):
        with pytest.raises(RepositoryNotFoundError):
            HfApi().dataset_info("me/private", token=token)
        with pytest.raises(GatedRepoError):
            hf_hub_download("me/gated", "a.txt", repo_type="dataset", token=token)
    HfApi().auth_check("me/private", repo_type="dataset", token=READ_TOKEN)
    with pytest.raises(HfHubHTTPError, match="write token"):
        HfApi().auth_check("me/private", repo_type="dataset", token=READ_TOKEN, write=True)


def test_commits_uploads_and_tags(hub):
    api = HfApi()
    api.create_repo("me/new", repo_type="dataset", private=True)
    api.create_repo("me/new", repo_type="dataset", exist_ok=True)
    first = hub.head("me/new")
    files = {"parts.nra": BINARY, "whole.nra": BINARY[:100], "README.md": b"---\nlicense: mit\n---\n"}

    def commit(files):
        operations = [CommitOperationAdd(path, content) for path, content in files.items()]
        return api.create_commit("me/new", operations, commit_message="m", repo_type="dataset", parent_commit=first)

    api.create_tag("me/new", tag="v1", revision=commit(files).oid, repo_type="dataset")
    assert hub.repo("me/new").private
    assert files.items() <= hub.files("me/new", "v1").items()
    assert (len(hub.seen("upload")), len(hub.seen("complete"))) == (4, 1)
    with pytest.raises(HfHubHTTPError, match="412"):
        commit({"late.txt": b"late"})


def test_datasets_reads_a_repo(hub, monkeypatch):
    import datasets
    import pyarrow as pa
    import pyarrow.parquet as pq

    hub.patch(monkeypatch)
    pq.write_table(pa.table({"text": ["a", "b"]}), buffer := io.BytesIO())
    commit = hub.add_repo("me/rows", {"data/train-00000-of-00001.parquet": buffer.getvalue(), "README.md": b"Rows"})
    assert list(datasets.load_dataset("me/rows", revision=commit, split="train")["text"]) == ["a", "b"]
    assert list(datasets.load_dataset("me/rows", revision=commit, split="train", streaming=True)) == [
        {"text": "a"},
        {"text": "b"},
    ]
