"""What a file is, by its name or by its first bytes."""

import re
from typing import Any, TypeGuard

from nra_writer.sample import Kind


def _each(extensions: str, kind: Kind, field: str) -> dict[str, tuple[Kind, str]]:
    return dict.fromkeys(extensions.split(), (kind, field))


# The kind of each extension, and the field that holds such a file when it is a sample by itself.
BY_EXTENSION: dict[str, tuple[Kind, str]] = {
    **_each("jpg jpeg jpe jfif mpo png apng webp gif bmp tif tiff avif jp2 pbm pgm ppm pnm qoi", "image", "image"),
    **_each("wav wave flac mp3 ogg oga opus aif aiff aifc au caf w64 rf64", "audio", "audio"),
    # Media that is stored and not decoded.
    **_each("heic heif jxl dng cr2 nef arw exr dcm svg", "binary", "image"),
    **_each("m4a aac wma amr mid midi", "binary", "audio"),
    **_each("mp4 m4v mov mkv webm avi mpg mpeg", "binary", "video"),
    **_each("txt text caption md rst csv tsv jsonl ndjson xml html htm yaml yml srt vtt lab", "text", "text"),
    **_each("json cls", "json", "json"),
    **_each("npy", "tensor", "tensor"),
    **_each("safetensors", "weights", "weights"),
    **_each("bin dat pt pth pkl pickle npz h5 onnx gguf pdf zip tar tgz gz bz2 xz zst parquet arrow", "binary", "file"),
}
_FIELDS = {extension: field for extension, (_, field) in BY_EXTENSION.items()}
MEDIA_FIELDS = ("image", "audio", "video")
COMPRESSIONS = ("gz", "bz2", "xz", "zst")
TABLE_EXTENSIONS = ("parquet", "pq", "arrow", "feather", "jsonl", "ndjson", "csv", "tsv", "psv")
# What people keep beside their data.
SIDE_EXTENSIONS = frozenset("json yaml yml toml cfg ini md rst html pdf bib names py ipynb r sh sql crc log".split())  # noqa: SIM905
_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|authors|_success|sha256sums|md5sums)(\.[\w.]+)?"
    r"|dataset_infos?\.json|dataset_dict\.json|state\.json|\..*"
)

_MARKS: tuple[tuple[bytes, int, bytes, str], ...] = (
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
    (b"ID3", 4, b"\0", "mp3"),
)


def split_extension(name: str) -> tuple[str, str]:
    """A path without its last extension, and that extension in lower case. A leading dot starts none."""
    stem, _, extension = name.rpartition(".")
    if not stem or not extension or stem[-1] == "/" or "/" in extension:
        return name, ""
    return stem, extension.lower()


def inner_extension(name: str) -> str:
    """`jsonl` for both `a.jsonl` and `a.jsonl.gz`."""
    stem, extension = split_extension(name)
    return (
        "tar"
        if extension in ("tgz", "tbz2", "txz")
        else split_extension(stem)[1]
        if extension in COMPRESSIONS
        else extension
    )


def field_of(name: str) -> str:
    """The field that a file of this name goes in by itself, or "" if only its content can tell."""
    # As `split_extension` has it, without the call: a listing asks this of every file, several times.
    stem, _, extension = name.rpartition(".")
    return _FIELDS.get(extension.lower(), "") if stem and stem[-1] != "/" else ""


def is_documentation(name: str) -> bool:
    """Whether a file describes the data beside it."""
    base = name.rpartition("/")[2].lower()
    is_data = inner_extension(base) in TABLE_EXTENSIONS or field_of(base) in MEDIA_FIELDS
    return bool(_DOCUMENTATION.fullmatch(base)) and (base[0] == "." or not is_data)


def media_extension(start: bytes) -> str | None:
    """The usual extension of an image or a clip that begins like this."""
    for mark, offset, second, extension in _MARKS:
        if start.startswith(mark) and start.startswith(second, offset):
            return extension
    return None


def kind_by_content(start: bytes) -> tuple[Kind, str]:
    """For a file whose extension says nothing."""
    if extension := media_extension(start):
        return BY_EXTENSION[extension]
    sample = start[:4096]
    # The last character may be cut in two.
    if (
        sample
        and b"\0" not in sample
        and len(sample.decode(errors="ignore").encode()) >= len(sample) - 3 * (len(start) >= 4096)
    ):
        return "text", "text"
    return "binary", "file"


def in_key(text: str) -> str:
    """A label or a column's name as one harmless part of a path."""
    escaped = re.sub(r"[/\\%\x00-\x1f\x7f]|^\.+$", lambda mark: f"%{ord(mark[0][0]):02X}" * len(mark[0]), text)
    return escaped.encode(errors="backslashreplace")[:200].decode(errors="ignore")


def without_time(wav: bytes) -> bytes:
    """libsndfile stamps a float WAV with the time of day, and a build must give the same bytes each time."""
    peak = wav.find(b"PEAK", 0, 128)
    return wav if peak < 0 else wav[: peak + 12] + bytes(4) + wav[peak + 16 :]


def is_media_cell(value: Any) -> TypeGuard[dict[str, Any]]:
    """As `datasets` stores a file: its bytes, its path, or both."""
    return (
        type(value) is dict
        and value.keys() == {"bytes", "path"}
        and isinstance(value["bytes"], bytes | None)
        and isinstance(value["path"], str | None)
    )
