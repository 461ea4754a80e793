import json
import random
import tracemalloc

import pytest

import nra_reader
import nra_writer
from nra_reader.errors import UsageError
from nra_reader.limits import MiB
from tests.support.archives import pack

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")


def packed(tmp_path, *files):
    (tmp_path / "model").mkdir()
    for number, tensors in enumerate(files, 1):
        safetensors.save_file(tensors, tmp_path / f"model/model-{number:05}-of-{len(files):05}.safetensors")
    pack(tmp_path / "model", tmp_path / "a.nra")
    return tmp_path / "a.nra"


def same(first, second):
    return safetensors.save(first) == safetensors.save(second)


def test_a_state_dict_and_its_slices_equal_what_was_saved(tmp_path, server):
    chance = random.Random(0)
    generator = torch.Generator().manual_seed(0)
    types = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.float8_e4m3fn, torch.uint8]
    tensors = {
        f"t{number}": (4 * torch.rand(chance.choices([0, 1, 7, 40], k=number % 4), generator=generator)).to(dtype)
        for number, dtype in enumerate(types * 4)
    }
    large = {"large": torch.rand(3000, 1000, generator=generator)}
    packed(tmp_path, tensors, large)
    stored = nra_reader.open(f"{server.url}/a.nra").tensors
    assert same(stored.to_torch(), tensors | large)
    assert list(stored.to_torch(names=["t3", "t1"])) == ["t3", "t1"]
    for _ in range(5):
        rows = {name: slice(chance.randint(-9, 9), chance.randint(-9, 50)) for name in tensors if tensors[name].ndim}
        assert same(stored.to_torch(names=rows), {name: tensors[name][part] for name, part in rows.items()})

    server.requests.clear()
    assert stored.shape_of("large") == (3000, 1000)
    assert (stored.read("large", slice(1500, 1510)) == large["large"][1500:1510].numpy()).all()
    assert server.bytes_sent < 4 * MiB
    assert stored.to_torch("meta", "large")["large"].is_meta
    with pytest.raises(UsageError, match="Give a slice of its first axis, with no step"):
        stored.read("large", slice(0, 10, 2))
    with pytest.raises(KeyError, match="has no tensor 'small'"):
        stored.to_torch(names=["small"])


def test_tied_tensors_are_one_and_equal_tensors_are_two_but_fetched_once(tmp_path, server):
    def new_model():
        layers = torch.nn.Sequential(*(torch.nn.Linear(500, 500) for _ in range(3)))
        layers[1].weight = layers[0].weight
        layers[2].weight.data.copy_(layers[0].weight.data)
        return layers

    model = new_model()
    (tmp_path / "model").mkdir()
    safetensors.save_model(model, tmp_path / "model/model.safetensors")
    pack(tmp_path / "model", tmp_path / "a.nra")
    state = nra_reader.open(f"{server.url}/a.nra").tensors.to_torch()
    assert server.bytes_sent < 1.1 * model[0].weight.nbytes
    assert state["0.weight"] is state["1.weight"]
    assert state["0.weight"].data_ptr() != state["2.weight"].data_ptr()
    loaded = new_model()
    loaded.load_state_dict(state, strict=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_note_that_happens_to_name_a_tensor_is_no_tie(tmp_path):
    (tmp_path / "model").mkdir()
    safetensors.save_file({"embedding": torch.ones(2)}, tmp_path / "model/model.safetensors", {"type": "embedding"})
    pack(tmp_path / "model", tmp_path / "a.nra")
    assert list(nra_reader.open(tmp_path / "a.nra").tensors.to_torch()) == ["embedding"]


def test_the_index_of_shards_says_which_copy_of_a_tensor_counts(tmp_path):
    (model := tmp_path / "model").mkdir()
    safetensors.save_file({"weight": torch.ones(1), "bias": torch.ones(1)}, model / "model-1.safetensors")
    safetensors.save_file({"weight": torch.full((1,), 9.0)}, model / "model-overlay.safetensors")
    shards = {"weight": "model-overlay.safetensors", "bias": "model-1.safetensors"}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    pack(model, tmp_path / "a.nra")
    tensors = nra_reader.open(tmp_path / "a.nra").tensors
    assert {name: tensor.item() for name, tensor in tensors.to_torch().items()} == {"weight": 9, "bias": 1}
    assert (len(tensors), tensors["model-1.safetensors:weight"]) == (2, 1)


def test_only_a_window_is_in_memory_beside_the_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr("nra_reader.reading.tensors.usable_threads", lambda: 2)
    stored = nra_reader.open(packed(tmp_path, {"large": torch.rand(8 * MiB)})).tensors
    # PyTorch's own memory is not traced.
    tracemalloc.start()
    try:
        assert stored.to_torch()["large"].nbytes == 32 * MiB
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 24 * MiB


def test_an_archive_without_weights_gives_no_empty_state_dict(tmp_path):
    nra_writer.write([{"text": "a"}], tmp_path / "a.nra", workers=1)
    with pytest.raises(UsageError, match="has no safetensors file"):
        nra_reader.open(tmp_path / "a.nra").tensors.to_torch()
