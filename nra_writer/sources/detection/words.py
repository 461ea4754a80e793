"""What people's names for files and folders usually mean."""

import os
import re
from collections.abc import Collection

from nra_reader.media.masks import is_mask_field
from nra_writer.formats import field_of, is_documentation, split_extension
from nra_writer.sources.discovery.splits import CONTAINERS, split_named, words_of

_CODE_EXTENSIONS = frozenset(
    {"py", "pyc", "ipynb", "r", "rmd", "m", "jl", "lua", "pl", "sh", "bat", "ps1", "js", "css", "sql"}
    | {"c", "cc", "cpp", "h", "cu", "java", "go", "rs", "toml", "cfg", "ini", "yaml", "yml", "lock", "cff", "bib"}
    | {"md5", "sha1", "sha256", "crc", "dvc", "url", "ico", "log"}
)
_CODE_NAME = re.compile(r"makefile|dockerfile|requirements[\w-]*\.txt|package(-lock)?\.json|manifest\.in")
# Only a README or a licence may go on in other words, since `credit_report.txt` is a document like any other.
_NOTE_NAME = re.compile(
    r"((readme|licen[cs]e)([-_. ][a-z][\w.-]*)?|notes?|todo|about|credits|contributing|contributors|datasheet|terms"
    r"|attribution|checksums?)\.(txt|md|rst|html|pdf)|notes?|todo|version(\.txt)?|_\w+"
)
_PROJECT_FOLDERS = frozenset(
    {"doc", "docs", "documentation", "notes", "assets", "static", "resources", "figs", "figures", "screenshots"}
    | {"scripts", "tools", "utils", "src", "code", "notebooks", "readme"}
)
_WORKING_FOLDERS = frozenset(
    {"data", "dataset", "datasets", "result", "results", "output", "outputs", "logs", "runs", "checkpoints", "demo"}
    | {"examples", "samples", "predictions", "plots"}
)
_FIGURE_WORDS = frozenset(
    {"logo", "banner", "teaser", "figure", "fig", "screenshot", "overview", "preview", "cover", "thumbnail", "icon"}
    | {"example", "examples", "samples", "demo", "diagram", "architecture", "plot", "chart", "header", "readme"}
)
_ANNOTATION_WORDS = frozenset(
    {"ann", "anno", "annots", "xml", "xmls", "ground", "truth", "depth", "depths", "disparity", "flow", "map", "maps"}
    | {"caption", "captions", "transcript", "transcripts", "transcription", "transcriptions", "matte", "alpha"}
)
_FORMAT_WORDS = frozenset({"png", "jpg", "jpeg", "tif", "bmp"})
_HOLDING_WORDS = CONTAINERS | _FORMAT_WORDS | {"rgb", "original", "originals"}
# These say that a folder holds data, and not which field of it.
_VAGUE_WORDS = frozenset({"data", "dataset", "set", "split", "part", "shard", "chunk", "files"}) | _FORMAT_WORDS
# The first word of each names the sample's own file.
_PAIRED_WORDS = (
    ("input", "target"),
    ("input", "output"),
    ("source", "target"),
    ("noisy", "clean"),
    ("hr", "lr"),
    ("blur", "sharp"),
    ("low", "high"),
    ("left", "right"),
    ("before", "after"),
    ("hazy", "clear"),
)
_DESCRIBING = re.compile(r"label|meta|annot|caption|transcri|ground|truth|target|split|train|test|val", re.IGNORECASE)
_SIDE_NAME = re.compile(
    r"schema|categor|class(?!ifi|ic)|label.?(name|map)|vocab|stat(s|istics)|summary|submission|info(?!rm)|codebook"
)
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|dev|eval)")


def base_of(name: str) -> str:
    return name.rpartition("/")[2]


def shared_start(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def is_code(name: str) -> bool:
    """Tell whether a file is a script, a notebook or a project's settings."""
    base = base_of(name).lower()
    return split_extension(base)[1] in _CODE_EXTENSIONS or bool(_CODE_NAME.fullmatch(base))


def is_note(name: str) -> bool:
    """Tell whether a file is written for people to read about the data, or is a tool's mark such as `_SUCCESS`."""
    base = base_of(name).lower()
    # A hidden file is here only because the user has asked for it.
    return not base.startswith(".") and (is_documentation(name) or bool(_NOTE_NAME.fullmatch(base)))


def is_project_folder(folder: str) -> bool:
    return not _PROJECT_FOLDERS.isdisjoint(folder.lower().split("/"))


def is_no_class(name: str) -> bool:
    """Tell whether a folder's name is one that projects use, such as `data`, `images` or `results`."""
    return name.lower() in _WORKING_FOLDERS | _PROJECT_FOLDERS or holds_samples(name)


def has_figure_name(name: str) -> bool:
    stem = split_extension(base_of(name))[0]
    return not _FIGURE_WORDS.isdisjoint(words_of(stem)) and not re.search(r"\d\d", stem)


def is_figure(name: str) -> bool:
    """Tell whether a picture's name or folder suggests that it illustrates a README."""
    return field_of(name) == "image" and (has_figure_name(name) or is_project_folder(name.rpartition("/")[0]))


def seems_to_describe(name: str) -> bool:
    """Tell whether a file's name or folder promises labels, captions or splits."""
    return bool(_DESCRIBING.search(base_of(name)) or re.search("(?i)(label|meta|annot)[^/]*/", name))


def is_side_name(name: str) -> bool:
    """Tell whether a file's name suggests a list of classes, a schema or statistics."""
    return bool(_SIDE_NAME.search(base_of(name).lower()))


def split_words(path: str) -> set[str]:
    """Return the splits that a path hints at, also within longer words such as `trainannot`."""
    return set(_SPLIT_WORD.findall(path.lower()))


def own_words(name: str) -> list[str]:
    """Return a name's words without those of splits, also where they run together as in `valannot` or `labelsTr`."""
    name = re.sub(r"(?<=s)T[rs]$", "", name)
    words = [word for word in words_of(name) if not split_named(word)]
    rests = [re.sub(r"^(train|test|val)", "", word) for word in words]
    return [rest if _is_annotation_word(rest) else word for word, rest in zip(words, rests, strict=True)]


def holds_samples(name: str) -> bool:
    """Tell whether a name such as `images` or `train_wavs` says that the samples' own files lie there."""
    words = set(own_words(name))
    return words <= _HOLDING_WORDS and not words <= _VAGUE_WORDS


def names_annotations(name: str) -> bool:
    words = [word for word in own_words(name) if word not in CONTAINERS]
    return bool(words) and all(map(_is_annotation_word, words))


def _is_annotation_word(word: str) -> bool:
    return word in _ANNOTATION_WORDS or is_mask_field(word)


def are_paired_words(one: str, other: str) -> bool:
    """Tell whether two names are the usual ones for the two halves of a sample."""
    both = set(words_of(one)), set(words_of(other))
    return any(
        first in mine and second in theirs for first, second in _PAIRED_WORDS for mine, theirs in (both, both[::-1])
    )


def leads_a_pair(name: str) -> bool:
    return any(first in words_of(name) for first, _ in _PAIRED_WORDS)


def field_named_after(name: str) -> str:
    """Return `mask` for `masks`, `train_masks` and `_mask`."""
    words = own_words(name)
    field = "_".join([word for word in words if word not in CONTAINERS] or words)
    return {"masks": "mask", "label": "labels"}.get(field, field)


def are_counters(names: Collection[str]) -> bool:
    """Tell whether names only count, as `1`, `img_002` and `a` do. Such names recur in unrelated folders."""
    start = re.sub(r"\d+$", "", shared_start(list(names)))
    return all(re.fullmatch(r"\d[\d_-]*\)?|[A-Za-z]?", name[len(start) :]) for name in names)
