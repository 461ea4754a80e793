"""Sorts a source's files into families, and sets aside what belongs to the project around the data."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from statistics import median
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from nra_reader.errors import SourceError
from nra_writer.formats import BY_EXTENSION, MEDIA_FIELDS, media_extension, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.sources.detection.words import base_of, has_figure_name, is_code, is_note, is_project_folder
from nra_writer.sources.files import SourceFile, SourceFiles

NOTE = "a file that only describes the dataset: source.unit `file` stores it"
CODE = "a script or a project's file: source.unit `file` stores it"
FIGURE = "a picture that only illustrates the dataset: source.unit `file` stores it"
# With more files than these, a family may well be the data.
MOST_STRAYS = 30
MOST_FIGURES = 10
# Past this many families, what is said of their names is said from a sample.
MANY_FAMILIES = 2000
_MOST_SNIFFED = 100
_LARGEST_SCRIPT = 1 << 20
_FOLDERS_OF_PICTURES = ("image", "images", "img", "imgs", "pic", "pics", "pictures", "media", "fig", "figure")
_NOTE_EXTENSIONS = ("txt", "md", "rst", "html", "pdf", "json", "")
T = TypeVar("T")


class Family(Struct, gc=False):
    """The files of one extension in one folder."""

    folder: str
    extension: str
    # `image`, `audio` or `video`, and empty for any other file.
    media: str
    files: list[SourceFile]


class Survey(Struct):
    found: SourceFiles
    settings: SourceSettings
    # What may be data.
    families: list[Family]
    # What is set aside, by the rule that names it.
    strays: dict[str, list[SourceFile]]

    @property
    def files(self) -> list[SourceFile]:
        return files_of(self.families)


def files_of(families: Iterable[Family]) -> list[SourceFile]:
    files: list[SourceFile] = []
    for family in families:
        files += family.files
    return files


def count_of(families: Iterable[Family]) -> int:
    return sum(len(family.files) for family in families)


def stem_of(file: SourceFile) -> str:
    return split_extension(base_of(file.name))[0]


def spread(items: Sequence[T], most: int) -> Sequence[T]:
    """Return up to `most` items, evenly spread."""
    return items[:: -(-len(items) // most) or 1]


def start_of(file: SourceFile, size: int) -> bytes:
    # Reading the file as a sample says why it cannot be opened.
    with suppress(PermissionError, FileNotFoundError), file.open() as opened, file.explaining_damage():
        return opened.read(size)
    return b""


def families_of(files: Iterable[SourceFile]) -> list[Family]:
    by_place: defaultdict[tuple[str, str], list[SourceFile]] = defaultdict(list)
    for file in files:
        folder, _, base = file.name.rpartition("/")
        stem, _, extension = base.rpartition(".")
        by_place[folder, extension.lower() if stem else ""].append(file)
    return [Family(folder, extension, _media_of(extension), some) for (folder, extension), some in by_place.items()]


def survey_of(found: SourceFiles, settings: SourceSettings, families: list[Family]) -> Survey:
    survey = Survey(found, settings, _with_unnamed_media(families), {})
    if settings.unit != "file" and not settings.files:
        _set_aside(survey, NOTE, _notes(survey.families))
        _set_aside(survey, FIGURE, _figures(survey.families))
        _set_aside(survey, CODE, _project_files(survey.families))
    return survey


def without(families: list[Family], files: Iterable[SourceFile]) -> list[Family]:
    names = {file.name for file in files}
    if not names:
        return families
    folders = {name.rpartition("/")[0] for name in names}
    kept = []
    for family in families:
        if family.folder in folders:
            family = replace(family, files=[file for file in family.files if file.name not in names])
        if family.files:
            kept.append(family)
    return kept


def stands_out(file: SourceFile, others: list[Family]) -> bool:
    """Tell whether a file has another extension than the others, or lacks the number that all of them have."""
    extension = split_extension(file.name)[1]
    alike = [family for family in others if family.extension == extension]
    stems = [stem_of(one) for family in spread(alike, 20) for one in spread(family.files, 20) if one is not file]
    are_numbered = all(re.search(r"\d", stem) for stem in stems)
    return not stems or (are_numbered and not re.search(r"\d", stem_of(file)))


def _media_of(extension: str) -> str:
    field = BY_EXTENSION.get(extension, ("", ""))[1]
    return field if field in MEDIA_FIELDS else ""


def _with_unnamed_media(families: list[Family]) -> list[Family]:
    """A few photos that have lost their extensions must not be taken for strays."""
    unnamed = [family for family in families if family.extension not in BY_EXTENSION]
    if count_of(unnamed) > _MOST_SNIFFED or not any(family.media for family in families):
        return families
    media: list[Family] = []
    for family in unnamed:
        for file in family.files:
            with suppress(SourceError):
                if extension := media_extension(start_of(file, 64)):
                    media.append(replace(family, media=_media_of(extension), files=[file]))
    return without(families, files_of(media)) + media


def _set_aside(survey: Survey, rule: str, files: list[SourceFile]) -> None:
    """What the user named, a caption of a photo, and the last files of a source are never strays."""
    if not files:
        return
    named = {base_of(path) for path in [*survey.settings.paths, *(survey.settings.include or ())]}
    folders = {file.name.rpartition("/")[0] for file in files}
    beside = [family for family in survey.families if family.media and family.folder in folders]
    stems = {split_extension(file.name)[0] for file in files_of(beside)} if rule != FIGURE else set()
    files = [file for file in files if base_of(file.name) not in named and split_extension(file.name)[0] not in stems]
    if files and (rest := without(survey.families, files)):
        survey.families, survey.strays[rule] = rest, files


def _notes(families: list[Family]) -> list[SourceFile]:
    notes = []
    for family in _near_the_top(families):
        if family.media:
            continue
        # Among many texts in a folder, `notice.txt` is one more of them.
        is_among_texts = bool(family.folder) and len(family.files) > 3 and family.extension in _NOTE_EXTENSIONS
        if is_among_texts or len(family.files) > 1000:
            # Names that start with a word sort before or after the numbered ones.
            ends = {file.name: file for file in [*family.files[:MOST_STRAYS], *family.files[-MOST_STRAYS:]]}
            few = family.files if not family.folder else ends.values()
            notes += [file for file in few if "readme" in file.name[len(family.folder) :].lower()]
        else:
            notes += [file for file in family.files if is_note(file.name)]
    return notes


def _near_the_top(families: list[Family]) -> list[Family]:
    """Of very many folders, return those where a project keeps its own files."""
    if len(families) <= MANY_FAMILIES:
        return families
    # Such folders have names without numbers, which rules out nearly all the others at once.
    words = [family for family in families if family.folder[-1:].isalpha() or not family.folder]
    return [family for family in words if not family.folder or is_project_folder(family.folder.partition("/")[0])]


def _in_project_folders(families: list[Family]) -> list[Family]:
    """Return the families in folders such as `docs`, unless such a folder looks like one more class."""
    inside = [family for family in _near_the_top(families) if is_project_folder(family.folder)]
    sizes: defaultdict[str, list[int]] = defaultdict(list)
    for family in spread(families, MANY_FAMILIES) if inside else ():
        if not is_project_folder(family.folder) and (family.folder or len(family.files) > MOST_FIGURES):
            sizes[family.extension].append(len(family.files))
    usual = {extension: median(counts) for extension, counts in sizes.items()}
    return [
        family
        for family in inside
        if 2 * len(family.files) < usual.get(family.extension, MOST_STRAYS)
        or all(has_figure_name(file.name) for file in family.files[:MOST_STRAYS])
    ]


def _figures(families: list[Family]) -> list[SourceFile]:
    pictures = [family for family in families if family.media == "image"]
    figures = {file.name: file for file in files_of(_in_project_folders(families)) if _is_picture(file)}
    for family in _near_the_top(pictures):
        if family.folder.lower() in _FOLDERS_OF_PICTURES and _are_odd_ones(family, pictures):
            figures |= {file.name: file for file in family.files}
        elif len(family.files) <= MOST_FIGURES:
            named = [file for file in family.files if has_figure_name(file.name)]
            is_apart = not family.folder and len(named) == len(family.files)
            figures |= {file.name: file for file in named if is_apart or stands_out(file, pictures)}
        elif not family.folder:
            ends = [*family.files[:MOST_FIGURES], *family.files[-MOST_FIGURES:]]
            figures |= {file.name: file for file in ends if has_figure_name(file.name) and stands_out(file, [family])}
        if len(figures) > MOST_STRAYS:
            return []
    # Beside nothing but scripts, the pictures are the data.
    rest = without(families, figures.values()) if figures else []
    return list(figures.values()) if any(not is_code(family.files[0].name) for family in rest) else []


def _are_odd_ones(family: Family, pictures: list[Family]) -> bool:
    """Tell whether a few pictures in `images` are unlike the many that lie elsewhere."""
    others = [other for other in pictures if other.folder != family.folder]
    is_few = len(family.files) <= min(MOST_FIGURES, count_of(others) // 3)
    return is_few and all(stands_out(file, others) and not re.search(r"\d\d", stem_of(file)) for file in family.files)


def _is_picture(file: SourceFile) -> bool:
    return _media_of(split_extension(file.name)[1]) == "image"


def _project_files(families: list[Family]) -> list[SourceFile]:
    others = [family for family in _near_the_top(families) if not family.media]
    files = {file.name: file for family in others for file in _code_in(family)}
    pages = [family for family in _in_project_folders(families) if family.extension in ("md", "rst", "html", "pdf", "")]
    files |= {file.name: file for file in files_of(pages)}
    # Many files of one such kind, which outnumber all the rest, may be a dataset of code.
    kinds = Counter(split_extension(name)[1] for name in files)
    rest = count_of(families) - len(files) if files else 0
    return [file for name, file in files.items() if kinds[split_extension(name)[1]] <= max(MOST_STRAYS, rest // 10)]


def _code_in(family: Family) -> list[SourceFile]:
    if len(family.files) > MOST_STRAYS and not is_code(f"x.{family.extension}"):
        return []
    return [
        file
        for file in family.files
        if is_code(file.name) and (file.size < _LARGEST_SCRIPT or family.extension == "ipynb")
    ]
