"""Normalizes Unicode form and line ends, and drops blank rows, in text files and in string fields."""

import unicodedata
from collections.abc import Collection

from nra_reader.text import decode_text
from nra_writer.manifest.normalize import TextSettings
from nra_writer.sample import Blob, Sample


class TextNormalizer:
    """Applies `normalize.text` to samples, one at a time."""

    def __init__(self, settings: TextSettings, annotation_fields: Collection[str] = ()) -> None:
        """The text in `annotation_fields` is no prose, so it is left alone unless the settings name it."""
        self._annotation_fields = annotation_fields
        self._settings = settings
        # The chosen fields that have held no text so far.
        self.unseen = set(settings.fields or ())

    def __call__(self, sample: Sample) -> bool:
        """Normalize the sample's text in place. Return False if the sample is to be dropped as blank."""
        chosen_fields = self._settings.fields
        has_text = has_words = False
        for name, value in sample.fields.items():
            is_chosen = name in chosen_fields if chosen_fields else name not in self._annotation_fields
            if not is_chosen:
                continue
            if type(value) is str:
                text = sample.fields[name] = self._normalized(value)
            elif type(value) is Blob and value.kind == "text":
                original = decode_text(value.read())
                text = self._normalized(original)
                # A file that needs no change keeps its bytes, and so its encoding.
                if text != original:
                    value.content = text.encode()
            # A missing value counts as blank text in a chosen field, or in a sample's only field.
            elif value is None and (chosen_fields or len(sample.fields) == 1):
                text = ""
            else:
                continue
            self.unseen.discard(name)
            has_text = True
            if text and not text.isspace():
                has_words = True
        return has_words or not has_text or not self._settings.drop_blank

    def _normalized(self, text: str) -> str:
        """Return the text in the Unicode form and with the line ends that the settings ask for."""
        form = self._settings.form
        line_ends = self._settings.line_ends
        if form and not text.isascii():
            text = unicodedata.normalize(form, text)
        if line_ends and "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        return text.replace("\n", "\r\n") if line_ends == "crlf" else text
