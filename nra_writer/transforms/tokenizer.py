"""Loads a tokenizer from the Hub or a folder. Only its JSON is read: no code of the repo's is run."""

import json
import posixpath
import re
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from blake3 import blake3
from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError
from tokenizers import Encoding, Tokenizer

from nra_reader.errors import SourceError, UsageError
from nra_reader.storage.addresses import HubAddress, parse_hub_address
from nra_reader.text import decode_text
from nra_writer.manifest.normalize import TensorSettings, TokenSettings
from nra_writer.net.hub import ask_hub

# GPT-2's files leave its end of text to the class's own default.
_USUAL_ENDS = ("<|endoftext|>", "</s>")
_FILES = ("tokenizer.json", "special_tokens_map.json", "tokenizer_config.json")
# This pattern is put round a special token's text, so that no document spells it. U+FFFF is no character.
_UNSPELLABLE = "\uffff{}\uffff"
_Json = dict[str, Any]


def commit_of(settings: TensorSettings | TokenSettings) -> str:
    """Return the Hub commit that the tokenizer's revision points to, or for a tokenizer on disk a hash of its files."""
    if _is_local(settings.tokenizer):
        return blake3(ascii([_read_local(settings.tokenizer, name) for name in _FILES]).encode()).hexdigest(20)
    repo = _repo(settings.tokenizer, settings.revision)
    if repo.revision and re.fullmatch(r"[0-9a-f]{40}", repo.revision):
        return repo.revision
    return str(ask_hub(lambda: HfApi().model_info(repo.repo_id, revision=repo.revision), repo).sha)


class Encoder(Protocol):
    """What the `Tokenizer` of `tokenizers` 0.x and the `CompiledTokenizer` of 1.x have in common."""

    def encode(self, text: str, /, *, add_special_tokens: bool = True) -> Encoding: ...

    def token_to_id(self, token: str, /) -> int | None: ...


class Caption(NamedTuple):
    """A caption's token ids, a mask that is 0 where they are padding, and whether the caption was cut to fit."""

    ids: list[int]
    attention_mask: list[int]
    was_cut: bool


class CaptionEncoder:
    """Cuts and pads each text to one length, as `transformers` does with the same repo.

    `fitted` is the encoder that cuts and pads, and `whole` the same one without either.
    """

    def __init__(self, whole: Encoder, fitted: Encoder) -> None:
        self._whole = whole
        self._fitted = fitted

    def encode(self, text: str) -> Caption:
        """Return the text's token ids at the fixed length, with their mask and whether any were cut off."""
        fitted = self._fitted.encode(text)
        # An encoding of `tokenizers` 1.x does not say whether it was cut, so a full one is compared with the whole.
        is_full = all(fitted.attention_mask)
        was_cut = is_full and len(self._whole.encode(text)) > len(fitted)
        return Caption(fitted.ids, fitted.attention_mask, was_cut)


@lru_cache(2)
def load_for_captions(name: str, revision: str | None, pad_token: str | None, max_length: int) -> CaptionEncoder:
    """Load a tokenizer, and return an encoder that cuts or pads any text to `max_length` ids.

    Without a `pad_token`, it pads with the tokenizer's own, or else with its end of text.
    """
    definition, config = _load(name, revision, "tensors")
    as_defined = _encoder(name, definition)
    usual = [
        _configured_token(config, "pad_token"),
        "[PAD]",
        "<pad>",
        _configured_token(config, "eos_token"),
        *_USUAL_ENDS,
    ]
    candidates = [pad_token] if pad_token else usual
    pad = _first_known(as_defined, candidates)
    definition = _without_special_spellings(definition, config)
    whole = _encoder(name, definition)
    if pad is None:
        raise UsageError(
            f"{name} has no token {pad_token or 'for padding'}. Set normalize.tensors.pad_token to one it has."
        )
    special_tokens = len(whole.encode(""))
    if max_length <= special_tokens:
        raise UsageError(
            f"{name} adds {special_tokens} tokens of its own to each caption, which leaves no room for the text. "
            "Raise normalize.tensors.max_length."
        )
    truncation = {
        "direction": str(config.get("truncation_side", "right")).capitalize(),
        "max_length": max_length,
        "strategy": "LongestFirst",
        "stride": 0,
    }
    padding = {
        "direction": str(config.get("padding_side", "right")).capitalize(),
        "strategy": {"Fixed": max_length},
        "pad_to_multiple_of": None,
        "pad_id": as_defined.token_to_id(pad),
        "pad_type_id": 0,
        "pad_token": pad,
    }
    return CaptionEncoder(whole, _encoder(name, definition, truncation, padding))


@lru_cache(2)
def load_for_documents(settings: TokenSettings) -> tuple[Encoder, int]:
    """Load a tokenizer, and return an encoder that neither cuts nor pads, and the id of the token between documents."""
    definition, config = _load(settings.tokenizer, settings.revision, "tokens")
    encoder = _encoder(settings.tokenizer, definition)
    # Without a config, an end that is marked as special comes first. Unmarked, `</s>` may be a tag of HTML.
    special_tokens = _special_tokens(definition, {})
    usual_ends = [*(token for token in (*_USUAL_ENDS, "[SEP]") if token in special_tokens), "<|endoftext|>"]
    usual = [_configured_token(config, "eos_token"), _configured_token(config, "sep_token"), *usual_ends]
    candidates = [settings.separator] if settings.separator else usual
    separator = _first_known(encoder, candidates)
    if separator is None:
        raise UsageError(
            f"{settings.tokenizer} has no token {settings.separator or 'for the end of a text'}. "
            "Set normalize.tokens.separator to one it has."
        )
    separator_id = encoder.token_to_id(separator) or 0
    if not settings.read_special_tokens:
        encoder = _encoder(settings.tokenizer, _without_special_spellings(definition, config))
    return encoder, separator_id


def ids_of_document(encoder: Encoder, text: str) -> list[int]:
    """Return a document's token ids, with no special token added."""
    # In `tokenizers` 0.x, only this method leaves out the offsets, which take a fifth of the time. 1.x has none.
    if hasattr(encoder, "encode_batch_fast"):
        ids: list[int] = encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids
    return encoder.encode(text, add_special_tokens=False).ids


def _special_tokens(definition: _Json, config: _Json) -> set[str]:
    """Return the added tokens that the definition marks as special, or to which the config gives a role."""
    with_roles = {_configured_token(config, role) for role in config if role.endswith("_token")}
    added_tokens = definition.get("added_tokens") or ()
    return {token["content"] for token in added_tokens if token.get("special") or token["content"] in with_roles}


def _without_special_spellings(definition: _Json, config: _Json) -> _Json:
    """Return the definition with its special tokens renamed, so that text which spells one is encoded as text.

    Every id stays. The library's own switch for this leaves such a token in the vocabulary of a Unigram model, where
    text still finds it.
    """
    model = dict(definition["model"])
    merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges") or ())
    # A token that BPE builds from others, or builds on, is ordinary text too.
    in_merges = {token for parts in merges for token in (*parts, "".join(parts))}
    new_names = {token: _UNSPELLABLE.format(token) for token in _special_tokens(definition, config) - in_merges}
    vocabulary = model.get("vocab")
    if isinstance(vocabulary, dict):
        model["vocab"] = {new_names.get(token, token): number for token, number in vocabulary.items()}
    elif vocabulary:
        model["vocab"] = [[new_names.get(token, token), score] for token, score in vocabulary]
    if model.get("unk_token") in new_names:
        model["unk_token"] = new_names[model["unk_token"]]
    added_tokens = [
        token | {"content": new_names[token["content"]], "normalized": False}
        if token["content"] in new_names
        else token
        for token in definition.get("added_tokens") or ()
    ]
    return definition | {"model": model, "added_tokens": added_tokens}


def _load(name: str, revision: str | None, section: str) -> tuple[_Json, _Json]:
    """Return the tokenizer's definition, and the settings that `transformers` keeps beside it, from disk or the Hub.

    `section` is the section of `normalize` that named it, for messages.
    """
    read = partial(_read_local, name) if _is_local(name) else partial(_read_from_hub, _repo(name, revision))
    definition = read(_FILES[0])
    if definition is None:
        raise UsageError(f"{name} has no tokenizer.json. Set normalize.{section}.tokenizer to a model that has.")
    special_tokens, config = (read(file) or "{}" for file in _FILES[1:])
    try:
        # A role that the config sets to null may still be given in the map of special tokens.
        settings = {key: value for key, value in dict(json.loads(config)).items() if value is not None}
        return json.loads(definition), {**json.loads(special_tokens), **settings}
    except (ValueError, TypeError) as error:
        raise _unreadable(name, error) from None


def _encoder(name: str, definition: _Json, truncation: _Json | None = None, padding: _Json | None = None) -> Encoder:
    """Build an encoder, with this truncation and padding in place of the definition's own.

    A plain install gets `tokenizers` 1.x, and one beside `transformers` gets 0.x. Their methods for these settings
    differ, but both read them from the definition.
    """
    try:
        tokenizer: Any = Tokenizer.from_str(json.dumps({**definition, "truncation": truncation, "padding": padding}))
        # In 1.x a Tokenizer only holds the definition, and what it compiles to does the encoding.
        encoder: Encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # The library raises Exception itself.
        raise _unreadable(name, error) from None
    return encoder


def _unreadable(name: str, error: Exception) -> SourceError:
    return SourceError(f"The tokenizer of {name} cannot be read: {error}. Choose another.")


def _configured_token(config: _Json, role: str) -> str | None:
    """Return the token that a tokenizer's config gives for a role such as "pad_token", or None if it gives none."""
    token = config.get(role)
    if isinstance(token, dict):
        token = token.get("content")
    return token if isinstance(token, str) else None


def _first_known(encoder: Encoder, tokens: Sequence[str | None]) -> str | None:
    """Return the first of these tokens that is in the encoder's vocabulary, or None if none is."""
    return next((token for token in tokens if token and encoder.token_to_id(token) is not None), None)


def _is_local(name: str) -> bool:
    """Return whether a tokenizer's name is a path on disk, and not a model on the Hub."""
    return name.startswith(("/", "./", "../"))


def _read_local(name: str, file: str) -> str | None:
    """Return the text of one file of a tokenizer on disk, or None if it is missing.

    `name` is the tokenizer's folder, or the path of its tokenizer.json under any name.
    """
    path = Path(name, file)
    if name.endswith(".json"):
        path = Path(name) if file == _FILES[0] else Path(name).with_name(file)
    return decode_text(path.read_bytes(), errors="replace") if path.is_file() else None


def _repo(name: str, revision: str | None) -> HubAddress:
    """Return the Hub address of a tokenizer, named as ORG/MODEL or hf://. `revision` overrides one in the name."""
    address = name if "://" in name else f"hf://{name}"
    repo = parse_hub_address(address)
    return repo._replace(revision=revision or repo.revision)


def _read_from_hub(repo: HubAddress, name: str) -> str | None:
    """Download one file of a tokenizer's repo on the Hub, and return its text, or None if the repo has no such file."""

    # The tokenizer may be named by its file, as it may on disk.
    subfolder = repo.path
    if repo.path.endswith(".json"):
        subfolder, definition_name = posixpath.split(repo.path)
        if name == _FILES[0]:
            name = definition_name

    def download() -> str | None:
        """Return the file's path in the Hub's local cache, or None if the repo has no such file."""
        try:
            return hf_hub_download(repo.repo_id, name, subfolder=subfolder or None, revision=repo.revision)
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            # A mirror of the Hub answers 404 without saying what is missing.
            if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404:
                return None
            raise

    path = ask_hub(download, repo)
    return Path(path).read_text("utf-8") if path else None
