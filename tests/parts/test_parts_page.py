import numpy as np
import pytest

from nra_writer.manifest import load_manifest
from nra_writer.pipeline.run import pack_manifest
from tests.support.archives import write_files
from tests.support.docs import snippets
from tests.support.made_data import clip
from tests.support.videos import video


def test_the_page_on_parts_runs_from_top_to_bottom(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    from safetensors.numpy import save

    monkeypatch.chdir(tmp_path)
    embedding = np.arange(120, dtype="float32").reshape(40, 3)
    files = {
        "songs/a.wav": clip(0, 100_000),
        "talks/a.wav": clip(1, 40_000),
        "talks/metadata.csv": b"file_name,from,to\na.wav,0,0.25\na.wav,0.25,0.75\n",
        "talks.yaml": snippets("parts.md", "yaml")[0].encode(),
        "videos/a.mp4": video(),
        "videos/b.mp4": video(seed=1),
        "model/model.safetensors": save({"embedding": embedding}),
    }
    write_files(tmp_path, files)
    pack_manifest(load_manifest(tmp_path / "talks.yaml"), tmp_path / "talks.nra")
    exec("\n".join(snippets("parts.md", "python")), page := {})
    assert len(page["second"]) == 8000
    assert page["seconds"] == [0.25, 0.5]
    assert len(page["sound"]) == page["sound"].sampling_rate / 2
    assert page["frames"].shape == (2, 8, 3, 224, 224)
    np.testing.assert_array_equal(page["mine"]["embedding"], embedding[20:])
    np.testing.assert_array_equal(page["first_rows"], embedding[:10])
