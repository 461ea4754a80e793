"""An audio file. Readers get its bytes, or with `decode=True` its sound."""

from pathlib import Path
from typing import Any, ClassVar

from nra_reader.field_types.base import CheckedFile, CheckOptions, DecodeOptions, Feature, FieldType, Preview


class AudioType(FieldType):
    extensions = (
        "wav", "wave", "flac", "mp3", "ogg", "oga", "opus", "m4a", "aac", "aif", "aiff", "aifc", "au", "caf", "w64",
        "rf64", "spx", "m4b", "mp2", "mpga",
    )  # fmt: skip
    is_media = True
    facts: ClassVar = {"format": str, "encoding": str, "rate": int, "channels": int, "duration": float}
    datasets_file_feature = "Audio"

    def check_file(self, content: bytes | Path, options: CheckOptions) -> CheckedFile:
        if options.depth == "none":
            return CheckedFile()
        from nra_reader.media.clips import check_clip

        return CheckedFile(check_clip(content, options.depth == "decode"))

    def decode(self, value: bytes, options: DecodeOptions) -> Any:
        from nra_reader.media.decode import decode_audio

        return decode_audio(value, options.sampling_rate)

    def preview(self, value: bytes, feature: Feature) -> Preview:
        from nra_reader.media.excerpts import excerpt

        return Preview(audio=excerpt(value))


TYPE = AudioType()
