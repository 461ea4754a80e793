import json
import re
import runpy
import sys

import pytest

import nra_writer
from tests.support.docs import PROJECT
from tests.support.servers import serve_folder
from tests.support.sources import require_real_hub

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def _one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_the_classifier_learns_the_sample_photos_from_an_encrypted_archive_over_http(data, capsys, monkeypatch):
    from examples import train_classifier

    monkeypatch.setenv("NRA_ENCRYPTION_KEY", "")  # The example sets its own, and this undoes that.
    opened, open_archive = [], nra_writer.open
    monkeypatch.setattr(
        nra_writer,
        "open",
        lambda *given, **options: opened.append(open_archive(*given, **options)) or opened[-1],
        raising=False,
    )
    train_classifier.main([str(data / "food101"), "--device", "cpu", "--epochs", "3", "--size", "32"])
    losses = [float(loss) for loss in re.findall(r"loss (\S+), .*validation accuracy", capsys.readouterr().out)]
    assert len(losses) == 3
    # Guessing among 13 classes has a loss of 2.56.
    assert losses[2] < min(losses[0], 2.3)
    assert {(archive.address[:7], archive.info.encrypted) for archive in opened} == {("http://", True)}


def test_the_classifier_resumes_from_its_checkpoint(url, server, tmp_path, capsys, monkeypatch):
    from examples import train_classifier

    save = train_classifier.save

    def save_and_stop(parts, path):
        save(parts, path)
        raise KeyboardInterrupt

    arguments = [
        url,
        "--device=cpu",
        "--epochs=1",
        "--batch-size=8",
        "--save-every=5",
        f"--checkpoint={tmp_path}/run.pt",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(train_classifier, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            train_classifier.main(arguments)
    train_classifier.main([*arguments, "--workers=1"])
    assert capsys.readouterr().out.startswith("Resuming epoch 1 with 10 of 13 batches left\nepoch 1: loss")
    assert {int(state["step"]) for state in torch.load(tmp_path / "run.pt")["optimizer"]["state"].values()} == {13}
    with pytest.raises(SystemExit, match="404"):
        train_classifier.main([f"{server.url}/gone.nra"])


def test_a_gpt2_from_its_archive_has_the_originals_logits(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    from examples import load_gpt2

    config = transformers.GPT2Config(vocab_size=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=7, eos_token_id=7)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate("abcdefgh")}, unk_token="h"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    for name in ("original", "other"):
        (tmp_path / name).mkdir()
        # As in the published file: no prefix, no head of its own, and a mask in each layer.
        masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 4, 4).tril() for layer in range(2)}
        weights = transformers.GPT2Model(config).state_dict() | masks
        save_file(weights, tmp_path / name / "model.safetensors", {"format": "pt"})
        (tmp_path / name / "config.json").write_text(json.dumps(config.to_dict()))
        tokenizer.save(str(tmp_path / name / "tokenizer.json"))
    nra_writer.pack([tmp_path / "original"], tmp_path / "site/gpt2.enc.nra")

    with serve_folder(tmp_path / "site") as server:
        arguments = [f"{server.url}/gpt2.enc.nra", "--prompt", "a b c", "--compare"]
        load_gpt2.main([*arguments, str(tmp_path / "original")])
        assert re.match(r"a b c .*\nAll 24 logits equal", capsys.readouterr().out)
        with pytest.raises(SystemExit, match="logits differ"):
            load_gpt2.main([*arguments, str(tmp_path / "other")])


@pytest.mark.slow
def test_a_linear_probe_learns_from_a_real_models_vectors(data, capsys, monkeypatch):
    pytest.importorskip("transformers")
    require_real_hub()
    script = PROJECT / "examples/linear_probe.py"
    monkeypatch.setenv("NRA_ENCRYPTION_KEY", "")  # The example sets its own, and this undoes that.
    # It runs as a script does, but in this process, which has imported the frameworks already.
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script), str(data / "food101"), "--device=cpu", "--size=70"])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert "780 samples" in printed
    # Guessing among 13 classes gets 8% right.
    assert float(re.search(r"validation accuracy (.*)%", printed)[1]) > 30
