"""Unicode form, line ends and blank rows, in text files and in string fields."""

import unicodedata
from collections.abc import Callable

from nra_writer.files import decode_text
from nra_writer.manifest.normalize import TextSettings
from nra_writer.sample import Blob, Sample


def tidier(settings: TextSettings) -> Callable[[Sample], bool]:
    """A function that changes a sample's text in place, and tells whether the sample is to be kept."""
    form, line_ends, chosen = settings.form, settings.line_ends, settings.fields

    def change(text: str) -> str:
        if form and not text.isascii():
            text = unicodedata.normalize(form, text)
        if line_ends and "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        return text.replace("\n", "\r\n") if line_ends == "crlf" else text

    def tidy(sample: Sample) -> bool:
        has_text = has_words = False
        for name, value in sample.fields.items():
            if chosen and name not in chosen:
                continue
            if type(value) is str:
                text = sample.fields[name] = change(value)
            elif type(value) is Blob and value.kind == "text":
                text = change(before := decode_text(value.read()))
                if text != before:
                    value.content = text.encode()
            elif value is None and (chosen or len(sample.fields) == 1):
                text = ""
            else:
                continue
            has_text, has_words = True, has_words or bool(text and not text.isspace())
        return has_words or not has_text or not settings.drop_blank

    return tidy
