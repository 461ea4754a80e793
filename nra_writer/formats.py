"""What a file is, by its name or by its first bytes."""

import re
from typing import Any, TypeGuard

from nra_reader.field_types import all_types
from nra_reader.text import is_text, marked_encoding
from nra_writer.sample import Kind


def _each(extensions: str, kind: Kind, field: str) -> dict[str, tuple[Kind, str]]:
    return dict.fromkeys(extensions.split(), (kind, field))


# By extension: a file's kind, and the field that holds the file when it is a sample by itself.
BY_EXTENSION: dict[str, tuple[Kind, str]] = {
    **{extension: (name, name) for name, kind in all_types().items() for extension in kind.extensions},
    # Media that is stored and not decoded.
    **_each("heic heif jxl dng cr2 nef arw exr dcm svg", "binary", "image"),
    **_each("wma amr mid midi", "binary", "audio"),
    **_each("bin dat pt pth pkl pickle npz h5 onnx gguf pdf zip tar tgz gz bz2 xz zst parquet arrow", "binary", "file"),
}
_FIELDS = {extension: field for extension, (_, field) in BY_EXTENSION.items()}
MEDIA_FIELDS = ("image", "audio", "video")
COMPRESSIONS = ("gz", "bz2", "xz", "zst")
TABLE_EXTENSIONS = ("parquet", "pq", "arrow", "feather", "jsonl", "ndjson", "csv", "tsv", "psv")
# The extensions of the notes, scripts and settings that people keep beside their data.
SIDE_EXTENSIONS = frozenset("json yaml yml toml cfg ini md rst html pdf bib names py ipynb r sh sql crc log".split())  # noqa: SIM905
_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|authors|_success|sha256sums|md5sums)(\.[\w.]+)?"
    r"|dataset_infos?\.json|dataset_dict\.json|state\.json|\..*"
)

# How much of a file's start is read to guess its kind.
SNIFFED_BYTES = 4096
# Magic numbers: a file's first bytes, an offset, the bytes at that offset, and the extension that they mean.
_MAGIC_NUMBERS: tuple[tuple[bytes, int, bytes, str], ...] = (
    (b"\xff\xd8\xff", 0, b"", "jpg"),
    (b"\x89PNG\r\n\x1a\n", 0, b"", "png"),
    (b"RIFF", 8, b"WEBP", "webp"),
    (b"GIF87a", 0, b"", "gif"),
    (b"GIF89a", 0, b"", "gif"),
    (b"II*\0", 0, b"", "tif"),
    (b"MM\0*", 0, b"", "tif"),
    (b"BM", 15, b"\0\0\0", "bmp"),
    (b"\0\0\0", 4, b"ftypavi", "avif"),
    (b"RIFF", 8, b"WAVE", "wav"),
    (b"RIFX", 8, b"WAVE", "wav"),
    (b"RF64", 8, b"WAVE", "wav"),
    (b"fLaC", 0, b"", "flac"),
    (b"OggS\0", 28, b"OpusHead", "opus"),
    (b"OggS\0", 28, b"\x01vorbis", "ogg"),
    (b"OggS\0", 28, b"\x7fFLAC", "oga"),
    (b"OggS\0", 28, b"Speex   ", "spx"),
    (b"\0\0\0", 4, b"ftypM4A ", "m4a"),
    (b"\0\0\0", 4, b"ftypM4B ", "m4a"),
    *((b"\0\0\0", 4, b"ftyp" + brand, "mp4") for brand in (b"iso", b"mp4", b"avc1", b"M4V ")),
    (b"\0\0\0", 4, b"ftypqt  ", "mov"),
    (b"\x1a\x45\xdf\xa3", 24, b"webm", "webm"),
    (b"\x1a\x45\xdf\xa3", 0, b"", "mkv"),
    (b"RIFF", 8, b"AVI ", "avi"),
    (b"ID3", 4, b"\0", "mp3"),
)


def split_extension(name: str) -> tuple[str, str]:
    """Return a path without its last extension, and that extension in lower case. A leading dot starts no extension."""
    stem, _, extension = name.rpartition(".")
    if not stem or not extension or stem[-1] == "/" or "/" in extension:
        return name, ""
    return stem, extension.lower()


def inner_extension(name: str) -> str:
    """Return a file's extension under any compression: `jsonl` for `a.jsonl.gz`, and `tar` for `a.tgz`."""
    stem, extension = split_extension(name)
    if extension in ("tgz", "tbz2", "txz"):
        return "tar"
    if extension in COMPRESSIONS:
        return split_extension(stem)[1]
    return extension


def field_of(name: str) -> str:
    """Return the field that a file of this name goes in by itself, or "" if only its content can tell."""
    # This repeats `split_extension` to save the call, since a listing asks for every file's field several times.
    stem, _, extension = name.rpartition(".")
    return _FIELDS.get(extension.lower(), "") if stem and stem[-1] != "/" else ""


def is_documentation(name: str) -> bool:
    """Tell whether a file describes the data beside it, as a README or a licence does. Every hidden file counts."""
    base = name.rpartition("/")[2].lower()
    is_data = inner_extension(base) in TABLE_EXTENSIONS or field_of(base) in MEDIA_FIELDS
    return bool(_DOCUMENTATION.fullmatch(base)) and (base[0] == "." or not is_data)


def media_extension(start: bytes) -> str | None:
    """Return the usual extension of an image, a clip or a video that starts with these bytes, or None."""
    for first_bytes, offset, later_bytes, extension in _MAGIC_NUMBERS:
        if start.startswith(first_bytes) and start.startswith(later_bytes, offset):
            return extension
    if start.startswith(b"\xff"):
        from nra_reader.media.clips.mpeg import format_of_frames

        # MP3 and AAC with no tag have no magic number, and are known by their frames.
        format = format_of_frames(start)
        return format.lower() if format else None
    return None


def kind_by_content(start: bytes) -> tuple[Kind, str]:
    """Guess the kind and the field of a file from its first bytes, where its extension does not tell them."""
    extension = media_extension(start)
    if extension:
        return BY_EXTENSION[extension]
    head = start[:SNIFFED_BYTES]
    # With no name to say that the file is text, only UTF-8 without a NUL is considered: arrays of small numbers are
    # valid UTF-8 too, and almost any bytes are valid UTF-16.
    if not head or b"\0" in head:
        return "binary", "file"
    # In a longer file, the head may end within a character, and a stray byte or two are forgiven.
    allowed_faults = 3 if len(head) == SNIFFED_BYTES else 0
    if head.isascii() or (marked_encoding(head) in (None, "utf-8") and is_text([head], allowed_faults=allowed_faults)):
        return "text", "text"
    return "binary", "file"


def in_key(text: str) -> str:
    """Return a label or a column's name in a form that is safe as one part of a path.

    Slashes, `%`, control characters and a name of nothing but dots are percent-escaped. The result is cut to 200 bytes.
    """
    escaped = re.sub(r"[/\\%\x00-\x1f\x7f]|^\.+$", lambda mark: f"%{ord(mark[0][0]):02X}" * len(mark[0]), text)
    return escaped.encode(errors="backslashreplace")[:200].decode(errors="ignore")


def is_media_cell(value: Any) -> TypeGuard[dict[str, Any]]:
    """Tell whether a value is a file as `datasets` stores it: a dict of its bytes and its path, either of them None."""
    return (
        type(value) is dict
        and value.keys() == {"bytes", "path"}
        and isinstance(value["bytes"], bytes | None)
        and isinstance(value["path"], str | None)
    )
