"""Against `transformers`, with real tokenizers from the Hub."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image

import nra_writer
from nra_reader.errors import SourceError, UsageError
from nra_writer.transforms import pinned
from tests.support import drawings
from tests.support.hub import HubStandIn
from tests.support.hub_datasets import GPT2, fill_hub
from tests.support.sources import build, manifest_for, picture, read, require_real_hub, write

CLIP = {"mean": [0.48145466, 0.4578275, 0.40821073], "std": [0.26862954, 0.26130258, 0.27577711]}


@pytest.mark.parametrize(
    ("tokenizer", "processor", "options"),
    [
        (GPT2, "ViTImageProcessorPil", {}),
        ("google-bert/bert-base-uncased", "CLIPImageProcessorPil", {"fit": "crop", "resample": "bicubic", **CLIP}),
    ],
)
def test_values_equal_those_of_transformers(data, tmp_path, tokenizer, processor, options):
    require_real_hub()
    import transformers

    with tarfile.open(data / "webdataset/cc12m-train-0000.tar") as shard:
        captions = [shard.extractfile(member).read().decode() for member in shard if member.name.endswith(".txt")]
    captions = [*captions[:6], "", "猫 é " * 40]
    photos = [path.read_bytes() for path in sorted((data / "near-duplicates").rglob("*.jpg"))[:7]]
    photos.append((data / "odd-images/mixed/hopper_gray.jpg").read_bytes())
    write(tmp_path, {f"{n}.jpg": photo for n, photo in enumerate(photos)})
    write(tmp_path, {f"{n}.txt": caption for n, caption in enumerate(captions)})
    result = read(tmp_path, {"tensors": {"tokenizer": tokenizer, "max_length": 32, **options}})

    theirs = transformers.AutoTokenizer.from_pretrained(tokenizer)
    theirs.pad_token = theirs.pad_token or theirs.eos_token
    tokens = theirs(captions, padding="max_length", truncation=True, max_length=32, return_tensors="np")
    images = [Image.open(io.BytesIO(photo)).convert("RGB") for photo in photos]
    pixels = getattr(transformers, processor)()(images, return_tensors="np")["pixel_values"]
    for row, ids, mask, values in zip(result.rows, tokens["input_ids"], tokens["attention_mask"], pixels, strict=True):
        np.testing.assert_allclose(row["pixel_values"], values, atol=1e-6, strict=True)
        np.testing.assert_array_equal(row["input_captions"], ids, strict=True)
        np.testing.assert_array_equal(row["attention_masks"], mask, strict=True)
        assert row["labels"].tolist() == [id if seen else -100 for id, seen in zip(ids, mask, strict=True)]
        assert row["NOCUDA_total_tokens"] == mask.sum()
    assert "cut" in result.noticed["7"]
    assert "6" not in result.noticed


@pytest.fixture
def hub(tmp_path_factory, monkeypatch, made_data):
    folder = tmp_path_factory.mktemp("hub")
    with HubStandIn(folder) as stand_in:
        stand_in.patch(monkeypatch)
        fill_hub(stand_in, made_data, folder / "manifests", ["gpt2-weights"])
        stand_in.add_repo("me/tokenizer", stand_in.files(GPT2), repo_type="model")
        yield stand_in


def test_the_tokenizer_is_pinned_to_a_commit(hub):
    settings = manifest_for("x", {"normalize": {"tensors": {"tokenizer": "me/tokenizer"}}}).normalize
    first = pinned(settings)
    assert first.tensors.revision == hub.head("me/tokenizer")
    hub.commit("me/tokenizer", {"more": b""})
    assert pinned(first) == first != pinned(settings)


def test_what_is_missing_is_named(hub, tmp_path):
    write(tmp_path, {"cat/1.jpg": picture(1), "cat/1.txt": "a cat", "cat/2.jpg": picture(2)})
    result = read(tmp_path, {"tensors": {"tokenizer": "me/tokenizer"}}, label="label")
    assert result.values["cat/1"]["label"] == 0
    assert 'no caption in "text" (its fields: image, label)' in result.rejected["cat/2"]
    hub.add_repo("me/bare", {"config.json": b"{}"}, repo_type="model")
    for tensors, error, message in (
        ({"tokenizer": "me/bare"}, UsageError, "has no tokenizer.json"),
        ({"tokenizer": "me/gone"}, SourceError, "me/gone is private, gated or does not exist"),
        ({"tokenizer": "me/tokenizer", "pad_token": "<nothing>"}, UsageError, "pad_token"),
    ):
        with pytest.raises(error, match=message):
            read(tmp_path, {"tensors": tensors})


@pytest.mark.parametrize("fit", ["stretch", "crop"])
def test_objects_and_masks_follow_the_pixels(hub, tmp_path, fit):
    box = (180, 80, 260, 160)
    sample = {
        "image": drawings.photo(box=box),
        "text": "a kite",
        "objects": {"boxes": [box], "labels": [1]},
        "mask": Image.fromarray(drawings.mask_of(box)),
    }
    nra_writer.write([sample], tmp_path / "kite.nra")
    tensors = {"tokenizer": "me/tokenizer", "size": 50, "fit": fit}
    build(tmp_path / "tensors.nra", tmp_path / "kite.nra", {"normalize": {"tensors": tensors}})
    (found,) = nra_writer.open(tmp_path / "tensors.nra", decode=True)
    assert found["objects"]["boxes"][0].tolist() == drawings.box_in(found["pixel_values"][0] > 0)
    assert found["objects"]["boxes"][0].tolist() == drawings.box_in(np.asarray(found["mask"]))
