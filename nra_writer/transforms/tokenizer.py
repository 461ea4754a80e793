"""Loads a tokenizer from the Hub or a folder. Only its JSON is read: no code of the repo's is run."""

import json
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
    whole = _encoder(name, definition)
    usual = [
        _configured_token(config, "pad_token"),
        "[PAD]",
        "<pad>",
        _configured_token(config, "eos_token"),
        *_USUAL_ENDS,
    ]
    candidates = [pad_token] if pad_token else usual
    pad = _first_known(whole, candidates)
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
        "pad_id": whole.token_to_id(pad),
        "pad_type_id": 0,
        "pad_token": pad,
    }
    return CaptionEncoder(whole, _encoder(name, definition, truncation, padding))


@lru_cache(2)
def load_for_documents(settings: TokenSettings) -> tuple[Encoder, int]:
    """Load a tokenizer, and return an encoder that neither cuts nor pads, and the id of the token between documents."""
    definition, config = _load(settings.tokenizer, settings.revision, "tokens")
    encoder = _encoder(settings.tokenizer, definition)
    usual = [_configured_token(config, "eos_token"), *_USUAL_ENDS, _configured_token(config, "sep_token"), "[SEP]"]
    candidates = [settings.separator] if settings.separator else usual
    separator = _first_known(encoder, candidates)
    if separator is None:
        raise UsageError(
            f"{settings.tokenizer} has no token {settings.separator or 'for the end of a text'}. "
            "Set normalize.tokens.separator to one it has."
        )
    return encoder, encoder.token_to_id(separator) or 0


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
        return json.loads(definition), {**json.loads(special_tokens), **json.loads(config)}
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
    return token.get("content") if isinstance(token, dict) else token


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
    path = Path(name) if name.endswith(".json") and file == _FILES[0] else Path(name, file)
    return decode_text(path.read_bytes(), errors="replace") if path.is_file() else None


def _repo(name: str, revision: str | None) -> HubAddress:
    """Return the Hub address of a tokenizer, named as ORG/MODEL or hf://. `revision` overrides one in the name."""
    address = name if "://" in name else f"hf://{name}"
    repo = parse_hub_address(address)
    return repo._replace(revision=revision or repo.revision)


def _read_from_hub(repo: HubAddress, name: str) -> str | None:
    """Download one file of a tokenizer's repo on the Hub, and return its text, or None if the repo has no such file."""

    def download() -> str | None:
        """Return the file's path in the Hub's local cache, or None if the repo has no such file."""
        try:
            return hf_hub_download(repo.repo_id, name, subfolder=repo.path or None, revision=repo.revision)
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            # A mirror of the Hub answers 404 without saying what is missing.
            if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404:
                return None
            raise

    path = ask_hub(download, repo)
    return Path(path).read_text("utf-8") if path else None
