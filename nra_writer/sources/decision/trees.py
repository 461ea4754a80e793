"""Which folders hold files that belong to those of another, and are neither samples nor classes."""

import posixpath
import re
from collections import Counter, defaultdict

from nra_reader.errors import SourceError
from nra_reader.media.masks import is_mask_field
from nra_writer.formats import MEDIA_FIELDS, field_of, is_documentation, split_extension
from nra_writer.manifest.source import JoinSettings
from nra_writer.sources.discovery.splits import CONTAINERS, split_named, words_of
from nra_writer.sources.files import SourceFile
from nra_writer.sources.folder.file_index import plain_path

_ANNOTATION_WORDS = frozenset(
    {"ann", "anno", "annots", "xml", "xmls", "ground", "truth", "depth", "depths", "caption", "captions"}
    | {"transcript", "transcripts", "transcription", "transcriptions", "map", "maps"}
)
_VAGUE = ("data", "dataset", "set", "split", "part")
_PAIRS = (
    {"input", "target"},
    {"input", "output"},
    {"noisy", "clean"},
    {"lr", "hr"},
    {"blur", "sharp"},
    {"low", "high"},
)
_SUFFIXES = ("mask", "seg", "segmentation", "gt", "label", "labels", "anno", "depth")
_SUFFIX = re.compile(rf"[-_.]({'|'.join(_SUFFIXES)})$", re.IGNORECASE)


def find_trees(files: list[SourceFile]) -> list[JoinSettings]:
    under: defaultdict[str, list[str]] = defaultdict(list)
    by_folder: defaultdict[str, list[str]] = defaultdict(list)
    for file in files:
        by_folder[file.name.rpartition("/")[0]].append(file.name)
    for folder, names in by_folder.items():
        for part in set(folder.split("/")) - {""}:
            under[part] += names
    named = sorted(part for part in under if _names_annotations(part))
    main = [
        part
        for part in under
        if _holds_files(part) and any(word not in _VAGUE and not split_named(word) for word in words_of(part))
    ]
    # Beside images/, a folder of any name may belong to it.
    parents = {folder.partition(part)[0] for part in main for folder in by_folder if part in folder.split("/")}
    beside = {
        folder[len(parent) :].partition("/")[0]
        for parent in parents
        for folder in by_folder
        if folder.startswith(parent)
    }
    others = sorted(part for part in beside - {"", *named, *main} if not split_named(part))
    # Beside seg_train/, seg_pred/ is no more the media than it is.
    words = {word for part in named for word in words_of(part) if not split_named(word) and word not in CONTAINERS}
    annotating = {name for part in under if words.intersection(words_of(part)) for name in under[part]}
    media = [
        name
        for names in by_folder.values()
        for name in names
        if field_of(name) in MEDIA_FIELDS and name not in annotating
    ]
    joins = [join for part in named if (join := _as_tree(part, under[part], media, 0.5, is_kept=bool(main)))]
    in_main = [
        name for name in dict.fromkeys(name for part in main for name in under[part]) if field_of(name) in MEDIA_FIELDS
    ]
    joins += [join for part in others[:20] if (join := _as_tree(part, under[part], in_main, 0.9, is_kept=True))]
    if not joins:
        _refuse_pairs(under)
    return joins or _by_suffix(media)


def _holds_files(folder: str) -> bool:
    words = [word for word in words_of(folder) if not split_named(word)]
    return bool(words) and all(word in CONTAINERS or word in ("rgb", "original", "originals") for word in words)


def _names_annotations(folder: str) -> bool:
    words = [word for word in words_of(folder) if not split_named(word) and word not in CONTAINERS]
    return bool(words) and all(word in _ANNOTATION_WORDS or is_mask_field(word) for word in words)


def _stem(name: str) -> str:
    return split_extension(plain_path(name).rpartition("/")[2])[0]


def _as_tree(folder: str, names: list[str], media: list[str], least: float, *, is_kept: bool) -> JoinSettings | None:
    """`is_kept` says that the media lies in a folder such as images/, which is no class."""
    own = set(names)
    stems = {_stem(name) for name in media if name not in own}
    names = [name for name in names if not is_documentation(name)]
    looked_at = [_stem(name) for name in names[:: len(names) // 1000 + 1]]
    endings = Counter(
        next((stem[at:] for at in range(len(stem), 0, -1) if stem[at : at + 1] in "-_." and stem[:at] in stems), None)
        for stem in looked_at
    )
    del endings[None]
    ending, count = endings.most_common(1)[0] if endings else ("", 0)
    if not count or count < least * len(looked_at):
        return None
    if not is_kept and not ending and split_extension(names[0])[1] in {split_extension(name)[1] for name in media}:
        raise _classes_or_pairs(posixpath.dirname(media[0]) or "the other files", folder)
    glob = re.sub(r"[*?\[]", lambda mark: f"[{mark[0]}]", folder)
    return JoinSettings(tree=glob, suffix=ending if ending and not field_of(f"x{ending}") else None)


def _refuse_pairs(under: dict[str, list[str]]) -> None:
    folders = [part for part in under if not split_named(part)]
    if len(folders) > 4:
        return
    stems = {part: sorted(map(_stem, under[part])) for part in folders}
    extensions = {part: {split_extension(name)[1] for name in under[part]} for part in folders}
    for one in folders:
        for other in (other for other in folders if one < other and stems[one] == stems[other]):
            is_named_so = {one.lower(), other.lower()} in _PAIRS
            differ = len(stems[one]) > 2 and extensions[one].isdisjoint(extensions[other])
            are_media = all(field_of(under[part][0]) in MEDIA_FIELDS for part in (one, other))
            if are_media and (is_named_so or differ) and under[one] != under[other]:
                raise _classes_or_pairs(one, other)


def _by_suffix(media: list[str]) -> list[JoinSettings]:
    """As 1_mask.png beside 1.jpg."""
    ending_so = (name for name in media if name.rpartition(".")[0].lower().endswith(_SUFFIXES))
    suffixed = [(name, match) for name in ending_so if (match := _SUFFIX.search(name.rpartition(".")[0]))]
    stems = {split_extension(name)[0] for name in media} if suffixed else set()
    suffixes = Counter(match[0] for name, match in suffixed if name[: match.start()] in stems)
    return [
        JoinSettings(tree=f"*{suffix}.*", suffix=suffix)
        for suffix, count in suffixes.items()
        if 10 * count >= len(media)
    ]


def _classes_or_pairs(one: str, other: str) -> SourceError:
    return SourceError(
        f"{one} and {other} hold files of the same stems, so they could be two classes, or the two halves of each "
        f"sample. For classes, set source.join to false. For pairs, set source.join to {other}.",
        settings=["join"],
    )
