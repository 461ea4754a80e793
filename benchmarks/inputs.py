"""This module makes the text and the weights that are measured. benchmarks.corpus makes the photos."""

import io
import random
import re
import shutil
import tarfile
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

_GPT2_VOCABULARY = 50_257
_TITLE = re.compile(r"^(?= = [^=\n].* = \n *$)", re.MULTILINE)


def wikitext(data: Path) -> list[str]:
    """Return the text of each WikiText file."""
    return [path.read_text(encoding="utf-8") for path in sorted((data / "wikitext").glob("*.raw"))]


def lines_of(data: Path) -> list[str]:
    """Return WikiText's lines that are not blank, each with its newline."""
    lines = []
    for text in wikitext(data):
        lines += [line + "\n" for line in text.split("\n") if line.strip()]
    return lines


def articles_of(data: Path) -> list[str]:
    """Return WikiText's articles, split at their titles."""
    articles = []
    for text in wikitext(data):
        articles += [article for article in _TITLE.split(text) if article.strip()]
    return articles


def write_numbered_lines(data: Path, count: int, path: Path) -> Path:
    """Write `count` lines of WikiText to `path`. Each starts with its number, so that none is deduplicated."""
    with path.open("w", encoding="utf-8") as file:
        lines = islice(cycle(lines_of(data)), count)
        file.writelines(f"{number}{line}" for number, line in enumerate(lines))
    return path


def write_short_rows(data: Path, count: int, path: Path) -> Path:
    """Write a Parquet file whose rows have an id, 5 to 24 words drawn from WikiText, and one of ten labels."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    words = " ".join(wikitext(data)).split()
    draw = random.Random(0)
    texts = [" ".join(draw.choices(words, k=draw.randint(5, 24))) for _ in range(count)]
    labels = draw.choices(range(10), k=count)
    pq.write_table(pa.table({"id": range(count), "text": texts, "label": labels}), path)
    return path


def write_files(texts: list[str], folder: Path) -> Path:
    """Write each text to a numbered file in the new `folder`."""
    folder.mkdir()
    for number, text in enumerate(texts):
        (folder / f"{number:05d}.txt").write_text(text, encoding="utf-8")
    return folder


def write_token_rows(count: int, length: int, path: Path) -> Path:
    """Write an .npy file of rows of ids from GPT-2's range. Their frequencies follow Zipf's law, as words' do."""
    weights = 1 / np.arange(1, _GPT2_VOCABULARY + 1)
    # Each id fills a stretch of the table by its weight, which is far quicker to draw from than the weights are.
    table = np.repeat(np.arange(_GPT2_VOCABULARY, dtype=np.uint16), np.rint(weights / weights[-1]).astype(int))
    np.save(path, table[np.random.default_rng(0).integers(len(table), size=(count, length), dtype=np.int32)])
    return path


def write_small_tokenizer(data: Path, path: Path) -> Path:
    """Train a tokenizer of GPT-2's kind with 1,000 tokens, and write it to `path`."""
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(lines_of(data)[:200], 1000, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(path))
    return path


def write_tiny_shards(count: int, folder: Path) -> Path:
    """Write `count` WebDataset shards of one short text each to the new `folder`."""
    folder.mkdir()
    for number in range(count):
        content = f"sample {number}".encode()
        member = tarfile.TarInfo(f"{number}.txt")
        member.size = len(content)
        with tarfile.open(folder / f"{number:06d}.tar", "w") as tar:
            tar.addfile(member, io.BytesIO(content))
    return folder


def download_gpt2(name: str) -> Path:
    """Return the path of one of GPT-2's files, which is downloaded from the Hub unless it is in its cache."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    file = "openai-community/gpt2", name
    cached = try_to_load_from_cache(*file)
    if isinstance(cached, str):
        return Path(cached)
    return Path(hf_hub_download(*file))


def write_weights(original: Path | None, folder: Path) -> Path:
    """Make `folder` with a copy of `original`, or with a small random model whose layers are named as GPT-2's are."""
    folder.mkdir()
    if original:
        shutil.copyfile(original, folder / "model.safetensors")
    else:
        draw = np.random.default_rng(0).standard_normal
        tensors = {f"h.{layer}.mlp.c_fc.weight": draw((128, 512), np.float32) for layer in range(12)}
        save_file(tensors | {"wte.weight": draw((8192, 128), np.float32)}, folder / "model.safetensors")
    return folder


def write_checkpoints(weights: Path, count: int, folder: Path) -> Path:
    """Write `count` checkpoints to `folder`. Each is `weights` with noise added to a different layer."""
    folder.mkdir()
    tensors = load_file(weights)
    draw = np.random.default_rng(0).standard_normal
    for layer in range(count):
        # GPT-2's `attn.bias` is the causal mask, which training leaves alone.
        names = [name for name in tensors if name.startswith(f"h.{layer}.") and not name.endswith(".attn.bias")]
        changed = {name: tensors[name] + draw(tensors[name].shape, np.float32) / 1000 for name in names}
        save_file(tensors | changed, folder / f"step-{layer}.safetensors")
    return folder
