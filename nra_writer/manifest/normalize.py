"""The keys of a manifest's `normalize` section: how samples are checked and changed."""

from typing import Annotated, Literal

from msgspec import Meta

from nra_reader.errors import UsageError
from nra_writer.manifest.base import Section

Check = Literal["none", "header", "decode"]
ImageFormat = Literal["jpeg", "png", "webp"]
Side = Annotated[int, Meta(ge=1, le=16_383)]
PerChannel = Annotated[list[float], Meta(min_length=3, max_length=3)]


class ImageSettings(Section, frozen=True):
    """What every image must be. One that already is keeps its bytes."""

    upright: Annotated[bool, Meta(description="Turn the pixels as the EXIF orientation says.")] = False
    srgb: Annotated[bool, Meta(description="Convert the colours of other profiles, and of CMYK, to sRGB.")] = False
    modes: Annotated[
        Annotated[list[Literal["RGB", "L", "RGBA"]], Meta(min_length=1)] | None,
        Meta(description="The 8-bit modes allowed. Other images are converted to the nearest of them."),
    ] = None
    max_side: Annotated[Side | None, Meta(description="Shrink images whose longest side is over this.")] = None
    format: Annotated[ImageFormat | None, Meta(description="The format that images are converted to.")] = None
    keep_formats: Annotated[
        list[ImageFormat] | None, Meta(description="Other formats that are no reason to convert an image.")
    ] = None
    quality: Annotated[int, Meta(ge=1, le=100, description="For JPEG and WebP. At 100, WebP is lossless.")] = 90
    unmoved: Annotated[
        list[str] | None, Meta(description="Fields that look like places in the image, and stay true when it shrinks.")
    ] = None

    def __post_init__(self) -> None:
        if self.keep_formats and not self.format:
            raise UsageError("`keep_formats` needs `format`, which says what the other images become.")
        if self.modes and "RGBA" in self.modes and self.format == "jpeg":
            raise UsageError("JPEG has no alpha. Take RGBA out of `modes`, or choose another format.")
        if self.modes == ["L"] and self.format == "webp":
            raise UsageError("WebP has no grey mode. Add RGB to `modes`, or choose another format.")


class AudioSettings(Section, frozen=True):
    """What every clip must be. One that already is keeps its bytes."""

    rate: Annotated[Annotated[int, Meta(ge=1000, le=384_000)] | None, Meta(description="Samples a second.")] = None
    channels: Annotated[Literal[1, 2] | None, Meta(description="Mono or stereo.")] = None
    format: Annotated[Literal["wav", "flac"] | None, Meta(description="Uncompressed WAV, or FLAC.")] = None


class TextSettings(Section, frozen=True):
    """Changes to text files and string fields."""

    form: Annotated[Literal["NFC", "NFD", "NFKC", "NFKD"] | None, Meta(description="A Unicode normal form.")] = None
    line_ends: Annotated[Literal["lf", "crlf"] | None, Meta(description="What ends each line.")] = None
    drop_blank: Annotated[bool, Meta(description="Skip the samples whose text is empty or all white space.")] = False
    fields: Annotated[
        Annotated[list[str], Meta(min_length=1)] | None, Meta(description="The fields to treat. Default: all text.")
    ] = None


class TensorSettings(Section, frozen=True):
    """Turns each image and caption into the tensors that a model takes."""

    tokenizer: Annotated[str, Meta(min_length=1, description="A model on the Hub that has a tokenizer.json.")]
    revision: Annotated[str | None, Meta(description="The tokenizer's branch, tag or commit.")] = None
    pad_token: Annotated[str | None, Meta(description="Default: the tokenizer's own, else its end of text.")] = None
    max_length: Annotated[int, Meta(ge=1, le=1 << 20, description="Captions are cut or padded to this.")] = 64
    image: Annotated[str, Meta(description="The field that holds the image.")] = "image"
    caption: Annotated[str, Meta(description="The field that holds the caption.")] = "text"
    size: Annotated[int, Meta(ge=1, le=4096, description="The side of the square of pixels.")] = 224
    fit: Annotated[
        Literal["stretch", "crop"], Meta(description="Stretch to the square, or scale and take the middle.")
    ] = "stretch"
    resample: Annotated[Literal["bilinear", "bicubic", "lanczos"], Meta(description="The filter.")] = "bilinear"
    mean: Annotated[PerChannel | None, Meta(description="Taken from each channel, on 0 to 1. Default: 0.5.")] = None
    std: Annotated[PerChannel | None, Meta(description="Divides each channel. Default: 0.5.")] = None

    def __post_init__(self) -> None:
        if self.std and min(self.std) <= 0:
            raise UsageError("Each value of `std` must be above zero.")


class TokenSettings(Section, frozen=True):
    """Turns text into rows of token ids."""

    tokenizer: Annotated[str, Meta(min_length=1, description="A model on the Hub, or a ./path, with a tokenizer.json.")]
    length: Annotated[int, Meta(ge=1, le=1 << 24, description="The ids in each row.")]
    revision: Annotated[str | None, Meta(description="The tokenizer's branch, tag or commit.")] = None
    field: Annotated[str, Meta(description="The field that holds the text.")] = "text"
    separator: Annotated[
        str | Literal[False] | None, Meta(description="The token after each document. Default: the end of text.")
    ] = None
    read_special_tokens: Annotated[
        bool, Meta(description="Take text that spells a special token for that token, as templated chats need.")
    ] = False
    remainder: Annotated[
        Literal["pad", "drop"], Meta(description="A shard's last, short row is filled with the separator, or dropped.")
    ] = "pad"


class NormalizeSettings(Section, frozen=True):
    """How samples are checked and changed. By default their bytes are kept."""

    check: Annotated[Check, Meta(description="How far each image and clip is read.")] = "decode"
    images: ImageSettings | None = None
    audio: AudioSettings | None = None
    text: TextSettings | None = None
    tensors: TensorSettings | None = None
    tokens: TokenSettings | None = None

    def __post_init__(self) -> None:
        if self.tensors and self.tokens:
            raise UsageError("`tensors` and `tokens` each replace a sample's text. Keep one of them.")
