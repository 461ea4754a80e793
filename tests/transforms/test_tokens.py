"""The separator of `normalize.tokens`, and text that spells a special token."""

import json

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from nra_reader.errors import UsageError
from tests.support.sources import read, require_real_hub, write


def ids_of(folder, texts, tokenizer, **settings):
    """The ids of these documents, in one stream."""
    write(folder, {"rows.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in texts)})
    tokens = {"tokenizer": str(tokenizer), "length": 1, **settings}
    return [int(row["input_ids"][0]) for row in read(folder / "rows.jsonl", {"tokens": tokens}).rows]


def save_tokenizer(folder, name="tokenizer.json", **config):
    """`<|endoftext|>` is 1 and `<|im_end|>` is 2. Only the config tells which of them ends a text."""
    vocabulary = {"?": 0, "<|endoftext|>": 1, "<|im_end|>": 2, "a": 3, "b": 4}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_end|>"])
    return write(folder, {name: tokenizer.to_str(), "tokenizer_config.json": json.dumps(config)})


@pytest.mark.parametrize("name", ["", "tokenizer.json", "mine.json"])
@pytest.mark.parametrize("end", ["<|im_end|>", {"content": "<|im_end|>"}])
def test_the_separator_is_the_configs_however_the_tokenizer_is_named(tmp_path, name, end):
    folder = save_tokenizer(tmp_path / "model", name or "tokenizer.json", eos_token=end)
    assert ids_of(tmp_path, ["a", "b"], folder / name) == [3, 2, 4, 2]


def test_a_tokenizer_with_no_end_asks_for_a_separator(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "</s>": 1, "a": 2}, unk_token="?"))
    folder = write(tmp_path / "model", {"tokenizer.json": tokenizer.to_str()})
    with pytest.raises(UsageError, match=r"normalize\.tokens\.separator"):
        ids_of(tmp_path, ["a"], folder)
    assert ids_of(tmp_path, ["a"], folder, separator="</s>") == [2, 1]


def test_text_spells_a_special_token_only_on_request(tmp_path):
    folder = save_tokenizer(tmp_path / "model")
    texts = ["a <|im_end|> b <|endoftext|>"]
    assert ids_of(tmp_path, texts, folder) == [3, 0, 4, 0, 1]
    assert ids_of(tmp_path, texts, folder, read_special_tokens=True) == [3, 2, 4, 1, 1]


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased", "FacebookAI/roberta-base"]
)
def test_real_tokenizers_keep_their_ids_and_take_special_tokens_as_text(tmp_path, name):
    require_real_hub()
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(name)
    end = theirs.sep_token_id if theirs.eos_token is None else theirs.eos_token_id
    plain = "A plain sentence, with <b>tags</b> & 3.14."
    assert ids_of(tmp_path, [plain], name) == [*theirs.encode(plain, add_special_tokens=False), end]

    spelt = f"before {theirs.decode([end])} after"
    *ids, last = ids_of(tmp_path, [spelt], name)
    assert (last, end in ids) == (end, False)
    assert theirs.decode(ids).replace(" ", "").endswith(spelt[-7:].replace(" ", ""))
