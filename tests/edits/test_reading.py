"""A reader sees an edited archive as one dataset, for few more requests, and notices any change to its layers."""

import pickle
import shutil

import pytest

import nra_reader
import nra_writer
from nra_reader import training
from nra_reader.errors import DamagedArchiveError, NraError
from nra_writer import compact, edit
from tests.support.archives import flip
from tests.support.commands import run, run_json
from tests.support.edits import comparable, embed, info_of, read, write_photos
from tests.support.made_data import picture
from tests.support.servers import serve_folder


@pytest.fixture
def edited(photos, tmp_path):
    edit(
        photos,
        update={"train/cat/0": {"label": "dog"}},
        drop=["train/cat/1", "test/dog/2"],
        append=write_photos(tmp_path / "day", [7], ["train"]),
        columns={"embedding": embed, "score": lambda batch: [len(sample["image"]) for sample in batch]},
    )
    return photos


@pytest.fixture
def folded(edited, tmp_path):
    nra_writer.pack(edited, tmp_path / "folded.nra")
    return tmp_path / "folded.nra"


def test_views_mixtures_and_loaders_are_as_on_a_compacted_copy(edited, folded):
    def seen(root):
        train = nra_reader.open(root, split="train")
        dogs = train.filter(lambda row: row["label"] == 1)
        mixture = training.mix([dogs, nra_reader.open(root, split="test")])
        views = [train, dogs, train.select(["train/dog/7", 0]), *train.random_split([0.5, 0.5]), mixture]
        views.append(pickle.loads(pickle.dumps(dogs)))
        return [[comparable(sample) for sample in view] for view in views], train.to_arrow(), train.features

    assert seen(edited) == seen(folded)
    loader = training.Loader(nra_reader.open(edited), batch_size=2, shuffle=True, collate_fn=list)
    batches = iter(loader)
    first = next(batches)
    state = loader.state_dict()
    resumed = training.Loader(nra_reader.open(edited), batch_size=2, shuffle=True, collate_fn=list)
    resumed.load_state_dict(state)
    keys = [sample["__key__"] for batch in (first, *resumed) for sample in batch]
    assert sorted(keys) == sorted(sample["__key__"] for sample in read(folded))


@pytest.mark.slow
@pytest.mark.parametrize("export", ["parquet", "webdataset", "files"])
def test_an_export_has_the_edits(edited, folded, tmp_path, export):
    run("extract", edited, "-o", tmp_path / "out", *(["--format", export] if export != "files" else []))
    nra_writer.pack(tmp_path / "out", tmp_path / "back.nra")

    def content(root):
        return sorted(repr(sorted(map(repr, (sample | {"__key__": ""}).values()))) for sample in read(root))

    run("extract", folded, "-o", tmp_path / "out2", *(["--format", export] if export != "files" else []))
    nra_writer.pack(tmp_path / "out2", tmp_path / "back2.nra")
    assert content(tmp_path / "back.nra") == content(tmp_path / "back2.nra")
    assert len(read(tmp_path / "back.nra")) == 12


@pytest.mark.slow
def test_diff_names_the_fields_and_the_report_is_made(photos, tmp_path):
    shutil.copy(photos, tmp_path / "old.nra")
    edit(photos, update={"train/cat/0": {"label": "dog"}}, drop="train/cat/1", columns={"embedding": embed})
    text = run("diff", tmp_path / "old.nra", photos).stdout
    assert "embedding" in text
    assert "train/cat/1" in text
    assert run_json("info", photos)["layers"] == 3
    run("report", photos, "-o", tmp_path / "report.html")
    assert "embedding" in (tmp_path / "report.html").read_text()


def test_the_requests_of_a_sample(tmp_path):
    samples = [{"__key__": str(n), "image": picture(n, (256, 256), quality=100), "label": 0, "n": n} for n in range(20)]
    nra_writer.write(samples, root := tmp_path / "a.nra")

    def cost(**options):
        """Return the requests and the bytes of reading each sample alone, once the first has been read."""
        with serve_folder(tmp_path) as server, nra_reader.open(f"{server.url}/a.nra", **options) as archive:
            archive[0]
            requests, sent = len(server.requests), server.bytes_sent
            for position in range(1, len(archive)):
                archive[position]
            return (len(server.requests) - requests) / (len(archive) - 1), server.bytes_sent - sent

    plain_requests, plain_bytes = cost()
    edit(root, update={str(n): {"label": 1, "n": -n} for n in range(0, 20, 2)}, drop=["5", "6"])
    assert cost()[0] <= plain_requests
    corrected = cost()
    edit(root, columns={"embedding": embed})
    assert cost()[0] <= plain_requests + 1
    assert cost(fields=["image", "label", "n"]) == corrected
    assert cost(fields=["embedding"])[1] < plain_bytes / 100


def test_a_reader_keeps_its_version_through_later_edits(edited):
    with serve_folder(edited.parent) as server, nra_reader.open(f"{server.url}/{edited.name}") as archive:
        before, state = read(edited), pickle.dumps(archive)
        for key in ("train/dog/0", "train/dog/1"):
            edit(edited, drop=key)
        assert [comparable(sample) for sample in archive] == before
        assert [comparable(sample) for sample in pickle.loads(state)] == before


@pytest.mark.parametrize("harm", ["removed", "swapped", "flipped"])
def test_no_layer_changes_unnoticed(tmp_path, harm):
    roots = [tmp_path / "a.nra", tmp_path / "b.nra"]
    layers = []
    for root, label in zip(roots, ("dog", "fox"), strict=True):
        nra_writer.write([{"__key__": "k", "text": "t", "label": "cat"}], root)
        edit(root, update={"k": {"label": label}})
        layers.append(root.with_suffix(".volumes") / info_of(root).volumes[-1].name)
    if harm == "flipped":
        flip(layers[0], 200)
    else:
        layers[0].unlink()
    if harm == "swapped":
        shutil.copy(layers[1], layers[0])
    assert not nra_reader.verify(roots[0], "full").ok
    with pytest.raises(NraError):
        read(roots[0])


def test_no_byte_of_the_root_changes_unnoticed(edited, tmp_path):
    content = edited.read_bytes()
    for offset in range(0, len(content), 37):
        edited.write_bytes(content)
        flip(edited, offset)
        try:
            assert not nra_reader.verify(edited, "full").ok, offset
        except DamagedArchiveError:
            continue


def test_compacting_keeps_the_size_of_the_volumes(tmp_path):
    nra_writer.pack(write_photos(tmp_path / "in", range(8)), root := tmp_path / "a.nra", volume_size=30_000)
    largest = max(volume.size for volume in info_of(root).volumes)
    edit(root, drop="train/cat/0")
    compact(root)
    assert max(volume.size for volume in info_of(root).volumes) == pytest.approx(largest, rel=0.2)
    assert {path.name for path in root.with_suffix(".volumes").iterdir()} == {v.name for v in info_of(root).volumes}
