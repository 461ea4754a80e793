import pytest

from tests.support.docs import snippets
from tests.support.hub import HubStandIn

pytest.importorskip("torch")


def test_the_training_page_runs_from_top_to_bottom(packed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with HubStandIn(tmp_path / "hub") as hub:
        hub.patch(monkeypatch)
        commit = hub.add_repo("me/benchmarks", {"food-101.enc.nra": packed[0] / "photos.enc.nra"}, private=True)
        hub.repo("me/benchmarks").tags["v1"] = commit
        names = {}
        for snippet in snippets("training.md", "python"):
            exec(snippet, names)
    assert names["same"] == names["sample"]
    assert names["images"].shape[1:] == (3, 224, 224)
    assert len(names["rest"]) == 95
    assert len(list(tmp_path.glob("nra-cache/*/*/*/*"))) > 103
