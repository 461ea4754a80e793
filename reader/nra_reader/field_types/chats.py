"""Recognising a chat: a list of messages, in the form of OpenAI and TRL or in that of ShareGPT."""

from collections.abc import Callable
from typing import Any, NamedTuple

# The names of a message's speaker and of its words, in each form.
_FORMS = (("role", "content"), ("from", "value"))


class Turn(NamedTuple):
    """One message of a chat."""

    speaker: str
    text: str


def turns_of(value: Any, as_text: Callable[[Any], str]) -> tuple[Turn, ...]:
    """Return a chat's messages, or nothing if the value is no chat. `as_text` words what is not text already."""
    if not isinstance(value, list | tuple) or not all(isinstance(message, dict) for message in value):
        return ()
    for speaker, words in _FORMS:
        has_speakers = all(isinstance(message.get(speaker), str) for message in value)
        if has_speakers and any(words in message for message in value):
            return tuple(Turn(message[speaker], _text_of(message, speaker, words, as_text)) for message in value)
    return ()


def _text_of(message: dict[str, Any], speaker: str, words: str, as_text: Callable[[Any], str]) -> str:
    """Return a message's words, and then a line for each other member that it has, such as its tool calls."""
    content = message.get(words)
    parts = content if isinstance(content, list) else [content]
    lines = []
    for part in parts:
        if isinstance(part, dict) and part.get("type") == "text":
            part = part.get("text")
        if part is not None:
            lines.append(as_text(part))
    for name, value in message.items():
        if name not in (speaker, words) and value is not None:
            lines.append(f"{name}: {as_text(value)}")
    return "\n".join(lines)
