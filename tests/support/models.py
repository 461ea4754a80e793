"""A language model that is made on the spot."""

import pytest

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def save_model(dtype=None, folder="model"):
    """Save a tiny GPT-2 in `folder`, with a chat template and a tokenizer that has a token for each digit's word."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    vocabulary = {word: number for number, word in enumerate(["unknown", "end", "user", "assistant", *DIGITS])}
    by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="unknown"))
    by_word.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=by_word, eos_token="end")
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.role }} {{ message.content }} end {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    tokenizer.save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=len(vocabulary), n_positions=128, n_embd=16, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1
    )
    model = transformers.GPT2LMHeadModel(config).to(dtype=dtype)
    model.save_pretrained(folder)
    return model
