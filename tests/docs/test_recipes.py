"""Runs each script of docs/recipes.md in this process, on a few generated samples.

To add a recipe, give it a heading with one `python` block, and a row in the page's first table. Then add a test here
that is named after the heading, writes the data into the current folder, calls `run_recipe`, and checks the result.
"""

import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import nra_writer
from tests.support import commands, drawings, videos
from tests.support.browser import save_from, viewing
from tests.support.docs import PROJECT, blocks
from tests.support.models import DIGITS, save_model
from tests.support.servers import serve_folder

torch = pytest.importorskip("torch")

SCRIPTS = {block.heading: block.text for block in blocks("recipes.md") if block.language == "python"}


def words_of(heading):
    return re.sub(r"[^\w ]", "", heading.lower()).split()


def test_every_recipe_has_a_test_and_a_row_in_the_table():
    page = (PROJECT / "docs/recipes.md").read_text()
    assert re.findall(r"^\| \[(.*?)\]", page, re.MULTILINE) == list(SCRIPTS)
    for heading in SCRIPTS:
        assert "test_" + "_".join(words_of(heading)) in globals(), heading


@pytest.fixture
def run_recipe(tmp_path, monkeypatch, capsys):
    """Enter an empty folder, and give a function that runs a recipe there.

    The function returns the script's global variables, with the losses that it printed under `losses`.
    """
    monkeypatch.chdir(tmp_path)

    def run(heading):
        variables = {"__name__": "__main__"}
        with torch.random.fork_rng():
            torch.manual_seed(0)
            exec(compile(SCRIPTS[heading], heading, "exec"), variables)
        losses = [float(loss) for loss in re.findall(r"^loss (.*)", capsys.readouterr().out, re.MULTILINE)]
        assert losses
        assert all(0 < loss < math.inf for loss in losses)
        return variables | {"losses": losses}

    return run


def save_picture(path, size, channel):
    """Save noise that is tinted red, green or blue, and that differs for each path."""
    pixels = np.random.default_rng(list(path.encode())).integers(0, 128, (size[1], size[0], 3), np.uint8)
    pixels[:, :, channel] += 100
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def test_classification(run_recipe):
    for split, count in (("train", 48), ("val", 4)):
        for channel, colour in enumerate(["red", "green", "blue"]):
            for number in range(count):
                save_picture(f"photos/{split}/{colour}/{colour}-{number}.jpg", (80, 60), channel)

    result = run_recipe("Classification")

    assert result["class_names"] == ["blue", "green", "red"]
    assert result["batch"]["image"].shape == (12, 3, 64, 64)
    assert len(result["losses"]) == 9
    assert result["correct"] == 12


@pytest.mark.slow
@pytest.mark.parametrize("format", ["coco", "voc", "yolo"])
def test_detection(run_recipe, tmp_path, monkeypatch, format):
    drawings.dataset(tmp_path / "objects/train", format)
    (tmp_path / "published").mkdir()
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    with serve_folder(tmp_path / "published") as server:
        monkeypatch.setattr("sys.argv", ["detection.py", f"{server.url}/objects.enc.nra"])
        result = run_recipe("Detection")

    batch = result["batch"]
    assert result["train"].address.startswith("http://")
    assert [image.shape for image in batch["image"]] == [(3, 160, 320)] * 2
    assert sorted(len(target["boxes"]) for target in batch["objects"]) == [0, 1]
    for image, target in zip(batch["image"], batch["objects"], strict=True):
        for box, label in zip(target["boxes"].tolist(), target["labels"], strict=True):
            assert box == drawings.box_in((image[0] > 0.5).cpu().numpy())
            assert result["class_names"][label] == "kite"


def test_speech(run_recipe):
    Path("speech/clips").mkdir(parents=True)
    lines = ["file_name,transcription"]
    lengths_at_16_khz = {}
    for number, word in enumerate(DIGITS[:8]):
        rate, channels = [(8000, 1), (44100, 2)][number % 2]
        tenths_of_a_second = 3 + number
        sound = np.random.default_rng(number).uniform(-0.5, 0.5, (rate * tenths_of_a_second // 10, channels))
        soundfile.write(f"speech/clips/{number}.wav", sound, rate)
        lines.append(f"clips/{number}.wav,say {word}")
        lengths_at_16_khz[f"say {word}"] = 1600 * tenths_of_a_second
    Path("speech/metadata.csv").write_text("\n".join(lines))

    result = run_recipe("Speech")

    batch = result["batch"]
    assert batch["audio"].shape == (8, 16_000)
    texts = ["".join(result["alphabet"][number - 1] for number in row if number) for row in batch["letters"]]
    assert dict(zip(texts, batch["audio_lengths"].tolist(), strict=True)) == lengths_at_16_khz


def test_chat_data(run_recipe):
    save_model()
    conversations = [["one", "two"], ["one two", "three four"], ["one", "two", "three", "five"], ["nine", "six"]]
    with open("chats.jsonl", "w") as file:
        for turns in conversations:
            messages = [{"role": ["user", "assistant"][place % 2], "content": text} for place, text in enumerate(turns)]
            print(json.dumps({"messages": messages}), file=file)

    result = run_recipe("Chat data")

    batch = result["batch"]
    replies = [result["tokenizer"].decode(labels[labels != -100]) for labels in batch["labels"]]
    assert sorted(replies) == ["five end", "six end", "three four end", "two end"]
    assert sorted(batch["attention_mask"].sum(1).tolist()) == [6, 6, 8, 12]


def commands_of(heading):
    """Return the arguments of each of a recipe's `nra-pipeline` commands."""
    texts = [block.text for block in blocks("recipes.md") if (block.heading, block.language) == (heading, "sh")]
    return [shlex.split(line, comments=True)[1:] for text in texts for line in text.splitlines()]


def test_chat_data_with_trl(run_recipe, monkeypatch):
    pytest.importorskip("trl")
    before = save_model().state_dict()
    with open("chats.jsonl", "w") as file:
        for word in DIGITS:
            messages = [{"role": "user", "content": word}, {"role": "assistant", "content": f"{word} {word}"}]
            print(json.dumps({"messages": messages}), file=file)
    for arguments in commands_of("Chat data with TRL"):
        commands.run(*arguments)

    with serve_folder("published") as server:
        monkeypatch.setattr("sys.argv", ["train.py", f"{server.url}/chats.enc.nra"])
        trainer = run_recipe("Chat data with TRL")["trainer"]

    # Three steps hold the ten chats and two more, of seven tokens each.
    assert (trainer.state.global_step, trainer.state.log_history[-1]["num_tokens"]) == (3, 84)
    trained = type(trainer.model).from_pretrained("chat-model").state_dict()
    assert any(not torch.equal(trained[name], before[name]) for name in before)


def test_tokens(run_recipe):
    save_model()
    Path("corpus").mkdir()
    stream = []
    for number, word in enumerate(DIGITS):
        words = [word] * (50 + 30 * number)
        Path(f"corpus/{number}.txt").write_text(" ".join(words))
        stream += [*words, "end"]

    result = run_recipe("Tokens")

    rows = np.stack(result["data"].column("input_ids"))
    assert rows.shape == (len(stream) // 128, 128)
    assert result["tokenizer"].convert_ids_to_tokens(rows.ravel().tolist()) == stream[: rows.size]
    assert len(result["losses"]) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_models_weights(run_recipe, dtype):
    original = save_model(dtype).state_dict()
    nra_writer.write([{"input_ids": np.arange(128) % 14}], "tokens.nra", workers=1)

    result = run_recipe("A model's weights")

    # One step of AdamW moves each weight by about its learning rate. Freshly drawn weights would be far off.
    trained = result["model"].cpu().state_dict()
    torch.testing.assert_close(trained, original, rtol=0.01, atol=2e-4)
    assert any(not torch.equal(trained[name], original[name]) for name in original)


def test_wrong_labels(browser, tmp_path, monkeypatch):
    pytest.importorskip("duckdb")
    monkeypatch.chdir(tmp_path)
    for channel, colour in enumerate(["red", "green", "blue"]):
        for number in range(8):
            save_picture(f"photos/train/{colour}/{colour}-{number}.jpg", (80, 60), channel)
    save_picture('photos/train/red/is "blue", really.jpg', (80, 60), 2)
    save_picture("photos/train/blue/stray.jpg", (80, 60), 1)
    nra_writer.pack("photos", "photos.nra")
    Path("recipe.py").write_text(SCRIPTS["Wrong labels"])
    view, edit = commands_of("Wrong labels")

    printed = subprocess.run([sys.executable, "recipe.py"], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "2 of 26 labels may be wrong." in printed
    with viewing([commands.NRA_PIPELINE, *view, "--no-browser"]) as viewer, browser.new_page() as page:
        page.set_default_timeout(120_000)
        page.goto(viewer.url)
        page.locator(".sample", has_text="stray").press("x")
        assert page.locator(".sample").count() == 2
        page.locator(".sample", has_text="really").press("l")
        page.keyboard.type("blue\n")
        page.click("#close")
        save_from(page, "labels.csv", tmp_path)
        save_from(page, "drop.txt", tmp_path)
    commands.run(*edit)

    with nra_writer.open("photos.nra") as data:
        names = data.features["label"]["names"]
        labels = {sample["__key__"]: names[sample["label"]] for sample in data}
    assert labels.pop('train/red/is "blue", really') == "blue"
    assert labels == {f"train/{colour}/{colour}-{number}": colour for colour in names for number in range(8)}


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Serve `published/`, and give a function that makes an archive's URL there the script's argument."""
    (tmp_path / "published").mkdir()
    with serve_folder(tmp_path / "published") as server:

        def at(name):
            monkeypatch.setattr("sys.argv", ["recipe.py", f"{server.url}/{name}"])
            return server

        yield at


def require_on_the_hub(model):
    pytest.importorskip("transformers")
    from huggingface_hub import model_info

    try:
        model_info(model, timeout=20)
    except Exception as error:
        pytest.skip(f"the Hub cannot be reached: {error}")


def test_speech_segments(run_recipe, published):
    require_on_the_hub("openai/whisper-tiny")
    Path("talks/wavs").mkdir(parents=True)
    soundfile.write("talks/wavs/monday.wav", np.random.default_rng(0).uniform(-0.1, 0.1, 8000 * 600), 8000)
    rows = [
        {"audio_filepath": "wavs/monday.wav", "offset": 100 * number, "duration": seconds, "text": DIGITS[number]}
        for number, seconds in enumerate([25, 26, 27, 45])
    ]
    Path("talks/manifest.json").write_text("\n".join(map(json.dumps, rows)))
    server = published("talks.nra")

    result = run_recipe("Speech segments")

    assert result["data"].info.encrypted
    assert len(result["losses"]) == 2
    assert server.bytes_sent < 1.5 * (25 + 26 + 27) * 8000 * 2
    tokens = result["processor"].tokenizer.convert_ids_to_tokens(result["labels"][0].tolist())
    assert tokens[:3] == ["<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    assert "".join(tokens[3:]).partition("<|endoftext|>")[0] in DIGITS[:3]


def test_video_clips(run_recipe, published):
    for number in range(8):
        path = Path("videos", ["walk", "wave"][number % 2], f"video-{number}.mp4")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(videos.video(frames=75, seed=100 * number))
    published("videos.nra")

    result = run_recipe("Video clips")

    assert result["data"].info.encrypted
    assert result["class_names"] == ["walk", "wave"]
    assert result["batch"]["video"].shape == (4, 8, 3, 64, 64)
    assert len(result["losses"]) == 2


def test_weights_from_a_url(run_recipe, published):
    require_on_the_hub("openai-community/gpt2")
    server = published("gpt2.nra")

    result = run_recipe("Weights from a URL")

    assert result["archive"].info.encrypted
    assert torch.equal(result["output"].logits, result["expected"].logits)
    assert server.bytes_sent < 470_000_000
    Path("published/gpt2.nra").unlink()
