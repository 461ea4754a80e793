"""What people's names for files and folders usually mean."""

import os
import re
from collections.abc import Collection

from nra_reader.field_types.mask import is_mask_field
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
_SAMPLE_FOLDER_WORDS = CONTAINERS | _FORMAT_WORDS | {"rgb", "original", "originals"}
# These words say that a folder holds data, and not which field of it.
_VAGUE_WORDS = frozenset({"data", "dataset", "set", "split", "part", "shard", "chunk", "files"}) | _FORMAT_WORDS
# The first word of each pair names the sample's main file.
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
_REFERENCE_NAME = re.compile(
    r"schema|categor|class(?!ifi|ic)|label.?(name|map)|vocab|stat(s|istics)|summary|submission|info(?!rm)|codebook"
)
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|dev|eval)")


def base_name(path: str) -> str:
    """Return the last name in a path: `1.jpg` for `cat/1.jpg`."""
    return path.rpartition("/")[2]


def folder_of(path: str) -> str:
    """Return a path without its last name: `cat` for `cat/1.jpg`, and "" for `1.jpg`."""
    return path.rpartition("/")[0]


def common_prefix(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071


def is_code(path: str) -> bool:
    """Tell whether a file is a script, a notebook or a project's settings."""
    base = base_name(path).lower()
    return split_extension(base)[1] in _CODE_EXTENSIONS or bool(_CODE_NAME.fullmatch(base))


def is_note(path: str) -> bool:
    """Tell whether a file is written for people to read about the data, or is a tool's marker such as `_SUCCESS`."""
    base = base_name(path).lower()
    if base.startswith("."):
        # A hidden file is listed only because the user has asked for it.
        return False
    return is_documentation(path) or bool(_NOTE_NAME.fullmatch(base))


def is_project_folder(folder: str) -> bool:
    """Tell whether a path goes through a folder such as `docs`, `assets` or `scripts`."""
    return not _PROJECT_FOLDERS.isdisjoint(folder.lower().split("/"))


def is_unlikely_class(name: str) -> bool:
    """Tell whether a folder's name is one that projects use, such as `data`, `images` or `results`."""
    return name.lower() in _WORKING_FOLDERS | _PROJECT_FOLDERS or suggests_samples(name)


def has_figure_name(path: str) -> bool:
    """Tell whether a file is named like an illustration: `logo.png` or `fig1.png`, but not `example_001.png`."""
    stem = split_extension(base_name(path))[0]
    return not _FIGURE_WORDS.isdisjoint(words_of(stem)) and not re.search(r"\d\d", stem)


def is_figure(path: str) -> bool:
    """Tell whether a file is a picture whose name or folder suggests that it illustrates a README."""
    return field_of(path) == "image" and (has_figure_name(path) or is_project_folder(folder_of(path)))


def seems_to_describe_samples(path: str) -> bool:
    """Tell whether a file's name or folder promises labels, captions or splits."""
    return bool(_DESCRIBING.search(base_name(path)) or re.search("(?i)(label|meta|annot)[^/]*/", path))


def is_reference_file(path: str) -> bool:
    """Tell whether a file's name suggests a list of classes, a schema or statistics, and so no samples."""
    return bool(_REFERENCE_NAME.search(base_name(path).lower()))


def split_hints(path: str) -> set[str]:
    """Return the words for splits that occur in a path, also at the start of longer words such as `trainannot`."""
    return set(_SPLIT_WORD.findall(path.lower()))


def words_without_splits(name: str) -> list[str]:
    """Return a name's words without those of splits, also where they run together as in `valannot` or `labelsTr`."""
    name = re.sub(r"(?<=s)T[rs]$", "", name)
    words = []
    for word in words_of(name):
        if split_named(word):
            continue
        after_split = re.sub(r"^(train|test|val)", "", word)
        if _is_annotation_word(after_split):
            words.append(after_split)
        else:
            words.append(word)
    return words


def suggests_samples(name: str) -> bool:
    """Tell whether a name such as `images` or `train_wavs` says that the samples' main files lie there."""
    words = set(words_without_splits(name))
    return words <= _SAMPLE_FOLDER_WORDS and not words <= _VAGUE_WORDS


def suggests_annotations(name: str) -> bool:
    """Tell whether a name such as `masks`, `train_captions` or `_depth` says that its files annotate others."""
    words = [word for word in words_without_splits(name) if word not in CONTAINERS]
    return bool(words) and all(map(_is_annotation_word, words))


def _is_annotation_word(word: str) -> bool:
    return word in _ANNOTATION_WORDS or is_mask_field(word)


def are_paired_words(name: str, other_name: str) -> bool:
    """Tell whether two names, in either order, are the usual ones for a sample's halves, as `noisy` and `clean` are."""
    words = set(words_of(name))
    other_words = set(words_of(other_name))
    for first, second in _PAIRED_WORDS:
        if (first in words and second in other_words) or (second in words and first in other_words):
            return True
    return False


def names_first_half(name: str) -> bool:
    """Tell whether a name has the word for the first half of a pair, such as `input`, `noisy` or `left`."""
    return any(first in words_of(name) for first, _ in _PAIRED_WORDS)


def field_named_after(name: str) -> str:
    """Return the field for the files of a folder or a suffix: `mask` for `masks`, `train_masks` and `_mask`."""
    words = words_without_splits(name)
    specific_words = [word for word in words if word not in CONTAINERS]
    field = "_".join(specific_words or words)
    return {"masks": "mask", "label": "labels"}.get(field, field)


def are_counters(names: Collection[str]) -> bool:
    """Tell whether names only count, as `1`, `img_002` and `a` do. Such names recur in unrelated folders."""
    prefix = re.sub(r"\d+$", "", common_prefix(list(names)))
    return all(re.fullmatch(r"\d[\d_-]*\)?|[A-Za-z]?", name[len(prefix) :]) for name in names)
