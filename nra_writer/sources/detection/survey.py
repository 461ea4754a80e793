"""Sorts a source's files into families, and sets aside what belongs to the project around the data."""

import math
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
from nra_writer.sources.detection.words import base_name, has_figure_name, is_code, is_note, is_project_folder
from nra_writer.sources.files import SourceFile, SourceFiles

# These are the rules by which strays are left out, as the report words them.
NOTE = "a file that only describes the dataset: source.unit `file` stores it"
CODE = "a script or a project's file: source.unit `file` stores it"
FIGURE = "a picture that only illustrates the dataset: source.unit `file` stores it"
# With more files than these, a family may well be the data.
MOST_STRAYS = 30
MOST_FIGURES = 10
# Past this many families, their names are judged from a sample of them.
MANY_FAMILIES = 2000
_MOST_SNIFFED = 100
_LARGEST_SCRIPT = 1 << 20
_FOLDERS_OF_PICTURES = ("image", "images", "img", "imgs", "pic", "pics", "pictures", "media", "fig", "figure")
_NOTE_EXTENSIONS = ("txt", "md", "rst", "html", "pdf", "json", "")
_PAGE_EXTENSIONS = ("md", "rst", "html", "pdf", "")
T = TypeVar("T")


class Family(Struct, gc=False):
    """The files of one extension in one folder."""

    folder: str
    extension: str
    # `image`, `audio` or `video`, and empty for any other file.
    media: str
    files: list[SourceFile]


class Survey(Struct):
    """A source's files, divided into possible data and strays, with the user's settings."""

    found: SourceFiles
    settings: SourceSettings
    # The files that may be data.
    families: list[Family]
    # The files that are set aside, by the rule that leaves them out.
    strays: dict[str, list[SourceFile]]

    @property
    def files(self) -> list[SourceFile]:
        """Return the files that may be data, which are all but the strays."""
        return files_of(self.families)


def files_of(families: Iterable[Family]) -> list[SourceFile]:
    files: list[SourceFile] = []
    for family in families:
        files += family.files
    return files


def count_files(families: Iterable[Family]) -> int:
    return sum(len(family.files) for family in families)


def total_size(files: Iterable[SourceFile]) -> int:
    return sum(file.size for file in files)


def stem_of(file: SourceFile) -> str:
    """Return a file's name without its folder and its last extension: `1` for `cat/1.jpg`."""
    return split_extension(base_name(file.name))[0]


def evenly_spaced(items: Sequence[T], most: int) -> Sequence[T]:
    """Return up to `most` items, taken at equal steps from the first one on."""
    step = max(1, math.ceil(len(items) / most))
    return items[::step]


def first_bytes(file: SourceFile, size: int) -> bytes:
    """Return the first `size` bytes of a file, or no bytes if it is missing or may not be read.

    The build reports such a file later, when it reads it as a sample.
    """
    with suppress(PermissionError, FileNotFoundError), file.open() as opened, file.explaining_damage():
        return opened.read(size)
    return b""


def families_of(files: Iterable[SourceFile]) -> list[Family]:
    """Group files into families, by their folder and their extension in lower case."""
    grouped: defaultdict[tuple[str, str], list[SourceFile]] = defaultdict(list)
    for file in files:
        folder, _, base = file.name.rpartition("/")
        stem, _, extension = base.rpartition(".")
        extension = extension.lower() if stem else ""
        grouped[folder, extension].append(file)
    return [Family(folder, extension, _media_of(extension), group) for (folder, extension), group in grouped.items()]


def survey_of(found: SourceFiles, settings: SourceSettings, families: list[Family]) -> Survey:
    """Return the survey of a source, with its notes, figures and scripts set aside as strays.

    Nothing is set aside if the user stores every file, or picks the files by patterns.
    """
    survey = Survey(found, settings, _with_sniffed_media(families), {})
    if settings.unit != "file" and not settings.files:
        _set_aside(survey, NOTE, _notes(survey.families))
        _set_aside(survey, FIGURE, _figures(survey.families))
        _set_aside(survey, CODE, _project_files(survey.families))
    return survey


def without_files(families: list[Family], files: Iterable[SourceFile]) -> list[Family]:
    """Return the families without these files. A family that is left empty is dropped."""
    names = {file.name for file in files}
    if not names:
        return families
    folders = {name.rpartition("/")[0] for name in names}
    remaining = []
    for family in families:
        if family.folder in folders:
            family = replace(family, files=[file for file in family.files if file.name not in names])
        if family.files:
            remaining.append(family)
    return remaining


def stands_out(file: SourceFile, others: list[Family]) -> bool:
    """Tell whether a file has another extension than the others, or lacks the number that all of them have.

    `logo.png` stands out both among `a.jpg, b.jpg` and among `1.png, 2.png`.
    """
    extension = split_extension(file.name)[1]
    same_extension = [family for family in others if family.extension == extension]
    other_stems = []
    for family in evenly_spaced(same_extension, 20):
        other_stems += [stem_of(other) for other in evenly_spaced(family.files, 20) if other is not file]
    if not other_stems:
        return True
    others_are_numbered = all(re.search(r"\d", stem) for stem in other_stems)
    return others_are_numbered and not re.search(r"\d", stem_of(file))


def _media_of(extension: str) -> str:
    """Return `image`, `audio` or `video` for an extension of that kind, and "" for any other."""
    field = BY_EXTENSION.get(extension, ("", ""))[1]
    return field if field in MEDIA_FIELDS else ""


def _with_sniffed_media(families: list[Family]) -> list[Family]:
    """Give each file of an unknown extension a media family of its own, if its first bytes show that it is media.

    A few photos that have lost their extensions must not be taken for strays. Files are opened only in a source that
    has other media, and only if they are few.
    """
    unknown = [family for family in families if family.extension not in BY_EXTENSION]
    if count_files(unknown) > _MOST_SNIFFED or not any(family.media for family in families):
        return families
    sniffed: list[Family] = []
    for family in unknown:
        for file in family.files:
            with suppress(SourceError):
                extension = media_extension(first_bytes(file, 64))
                if extension:
                    sniffed.append(replace(family, media=_media_of(extension), files=[file]))
    return without_files(families, files_of(sniffed)) + sniffed


def _set_aside(survey: Survey, rule: str, files: list[SourceFile]) -> None:
    """Move these files from the survey's families to its strays, under `rule`.

    A file stays if the user named it, or if it is a caption, as `notes.txt` is beside `notes.jpg`. All of them stay if
    the source would otherwise be empty.
    """
    if not files:
        return
    named_by_user = {base_name(path) for path in [*survey.settings.paths, *(survey.settings.include or ())]}
    media_stems: set[str] = set()
    # A figure is media itself, so it would always match its own stem.
    if rule != FIGURE:
        folders = {file.name.rpartition("/")[0] for file in files}
        media_beside = files_of(family for family in survey.families if family.media and family.folder in folders)
        media_stems = {split_extension(file.name)[0] for file in media_beside}
    strays = [
        file
        for file in files
        if base_name(file.name) not in named_by_user and split_extension(file.name)[0] not in media_stems
    ]
    remaining = without_files(survey.families, strays)
    if strays and remaining:
        survey.families = remaining
        survey.strays[rule] = strays


def _notes(families: list[Family]) -> list[SourceFile]:
    """Return the files that only describe the dataset, such as a README or a licence."""
    notes = []
    for family in _likely_project_families(families):
        if family.media:
            continue
        is_among_texts = bool(family.folder) and len(family.files) > 3 and family.extension in _NOTE_EXTENSIONS
        if is_among_texts or len(family.files) > 1000:
            # Among many texts in a folder, `notice.txt` is one more of them, so only a README counts as a note.
            notes += _readmes_in(family)
        else:
            notes += [file for file in family.files if is_note(file.name)]
    return notes


def _readmes_in(family: Family) -> list[SourceFile]:
    """Return the files of a family that have `readme` in their names.

    Below the top folder, only both ends of the sorted files are searched: a name that starts with a word sorts before
    or after the numbered ones.
    """
    files = family.files
    if family.folder and len(files) > 2 * MOST_STRAYS:
        files = [*files[:MOST_STRAYS], *files[-MOST_STRAYS:]]
    return [file for file in files if "readme" in file.name[len(family.folder) :].lower()]


def _likely_project_families(families: list[Family]) -> list[Family]:
    """Return the families in which to look for a project's own files, such as its notes and scripts.

    In a small source that is all of them. In a very large one it is, for speed, only those in the top folder or under a
    folder such as `docs`.
    """
    if len(families) <= MANY_FAMILIES:
        return families
    # A project's folders do not end in numbers, which rules out nearly all the others at once.
    unnumbered = [family for family in families if family.folder[-1:].isalpha() or not family.folder]
    return [family for family in unnumbered if not family.folder or is_project_folder(family.folder.partition("/")[0])]


def _in_project_folders(families: list[Family]) -> list[Family]:
    """Return the families in folders such as `docs`, unless such a folder looks like one more class.

    It looks like a class if it has at least half as many files as the data's folders usually have, and they are not
    all named like figures.
    """
    suspects = [family for family in _likely_project_families(families) if is_project_folder(family.folder)]
    if not suspects:
        return []
    file_counts: defaultdict[str, list[int]] = defaultdict(list)
    for family in evenly_spaced(families, MANY_FAMILIES):
        if not is_project_folder(family.folder) and (family.folder or len(family.files) > MOST_FIGURES):
            file_counts[family.extension].append(len(family.files))
    usual_count = {extension: median(counts) for extension, counts in file_counts.items()}
    project_families = []
    for family in suspects:
        is_small = 2 * len(family.files) < usual_count.get(family.extension, MOST_STRAYS)
        if is_small or all(has_figure_name(file.name) for file in family.files[:MOST_STRAYS]):
            project_families.append(family)
    return project_families


def _figures(families: list[Family]) -> list[SourceFile]:
    """Return the pictures that only illustrate the dataset, such as `logo.png` or `docs/overview.png`.

    Return none if there would be many, or if nothing but scripts would be left: the pictures are then the data.
    """
    pictures = [family for family in families if family.media == "image"]
    figures = {file.name: file for file in files_of(_in_project_folders(families)) if _is_picture(file)}
    for family in _likely_project_families(pictures):
        for file in _figures_in(family, pictures):
            figures[file.name] = file
        if len(figures) > MOST_STRAYS:
            return []
    if not figures:
        return []
    remaining = without_files(families, figures.values())
    if all(is_code(family.files[0].name) for family in remaining):
        return []
    return list(figures.values())


def _figures_in(family: Family, pictures: list[Family]) -> list[SourceFile]:
    """Return the pictures of one family that seem to be illustrations. `pictures` are all the families of images."""
    if family.folder.lower() in _FOLDERS_OF_PICTURES and _are_few_and_unlike_the_rest(family, pictures):
        return family.files
    if len(family.files) <= MOST_FIGURES:
        named_like_figures = [file for file in family.files if has_figure_name(file.name)]
        if not family.folder and len(named_like_figures) == len(family.files):
            return named_like_figures
        return [file for file in named_like_figures if stands_out(file, pictures)]
    if not family.folder:
        # A name such as `logo` sorts before or after the many numbered ones.
        ends = [*family.files[:MOST_FIGURES], *family.files[-MOST_FIGURES:]]
        return [file for file in ends if has_figure_name(file.name) and stands_out(file, [family])]
    return []


def _are_few_and_unlike_the_rest(family: Family, pictures: list[Family]) -> bool:
    """Tell whether a family has only a few pictures, each named unlike the many that lie in other folders."""
    others = [other for other in pictures if other.folder != family.folder]
    if len(family.files) > min(MOST_FIGURES, count_files(others) // 3):
        return False
    return all(stands_out(file, others) and not re.search(r"\d\d", stem_of(file)) for file in family.files)


def _is_picture(file: SourceFile) -> bool:
    return _media_of(split_extension(file.name)[1]) == "image"


def _project_files(families: list[Family]) -> list[SourceFile]:
    """Return the scripts and settings of the project around the data, and the pages in folders such as `docs`."""
    suspects: dict[str, SourceFile] = {}
    for family in _likely_project_families(families):
        if not family.media:
            suspects |= {file.name: file for file in _code_in(family)}
    pages = files_of(family for family in _in_project_folders(families) if family.extension in _PAGE_EXTENSIONS)
    suspects |= {file.name: file for file in pages}
    if not suspects:
        return []
    # Many files of one such extension may be a dataset of code, so they are not set aside.
    extension_counts = Counter(split_extension(name)[1] for name in suspects)
    other_file_count = count_files(families) - len(suspects)
    limit = max(MOST_STRAYS, other_file_count // 10)
    return [file for name, file in suspects.items() if extension_counts[split_extension(name)[1]] <= limit]


def _code_in(family: Family) -> list[SourceFile]:
    """Return the family's scripts and settings. A large file does not count as one, unless it is a notebook."""
    # A large family is judged by its extension alone, which saves a look at each name.
    if len(family.files) > MOST_STRAYS and not is_code(f"x.{family.extension}"):
        return []
    are_notebooks = family.extension == "ipynb"
    return [file for file in family.files if is_code(file.name) and (file.size < _LARGEST_SCRIPT or are_notebooks)]
