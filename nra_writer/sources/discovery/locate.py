"""Turns a source's paths, patterns and addresses into one list of files."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from msgspec.structs import replace

from nra_reader.errors import SourceError, UsageError
from nra_reader.storage.addresses import is_hub, is_remote, is_s3, public_address
from nra_writer.formats import MEDIA_FIELDS, field_of, inner_extension, split_extension
from nra_writer.manifest.source import SourceSettings
from nra_writer.net import telemetry
from nra_writer.sample import Notice, Reject, Skip
from nra_writer.sources.discovery.patterns import expand_braces, folder_matcher, is_glob, matcher
from nra_writer.sources.discovery.private import OUTSIDE, SECRET, SMALL_BYTES, Privacy, glob_for, holds_a_secret
from nra_writer.sources.discovery.splits import splits_among
from nra_writer.sources.discovery.walk import JUNK, Walk, is_junk, printable
from nra_writer.sources.files import SourceFile, SourceFiles

_EXCLUDED = "left out by source.include or source.exclude"
_MOST_STRAYS = 100


def locate(settings: SourceSettings, commit: str | None, build_paths: Sequence[Path | str]) -> SourceFiles:
    """Return the files at a source's paths, less private files, junk, and what `include` and `exclude` leave out.

    `commit` pins a source on the Hub. `build_paths` are the build's own output and work, which are passed over.
    """
    paths = settings.paths
    if any(map(is_remote, paths)):
        from nra_reader.storage.hub.environment import address_of_link

        paths = [str(address_of_link(path) or path) for path in paths]
    if any(map(is_hub, paths)):
        with telemetry.off:
            from nra_writer.sources.discovery.hub import find_on_hub

            found = find_on_hub(replace(settings, path=paths), commit)
    elif settings.revision or settings.config:
        raise UsageError(
            "source.revision and source.config are for hf:// addresses only. Remove them.",
            settings=["revision", "config"],
        )
    else:
        real_build_paths = {_real_address(str(path)) for path in build_paths}
        found = _merged([_find(path, settings, real_build_paths) for path in paths])
    found.asked_for += settings.include or []
    leave_out_private(found)
    if is_one_container(found):
        # `include` chooses among the container's members later, and must not leave out the container itself.
        settings = replace(settings, include=None)
    apply_filters(found, settings)
    found.remarks += _links_followed(found)
    return found


def _real_address(path: str) -> str:
    """Return a local path with its links resolved, and an `s3://` address as it is."""
    return path if is_s3(path) else os.path.realpath(path)


def leave_out_private(found: SourceFiles) -> None:
    """Move hidden files and files of keys or tokens out of `found.files`, and count them as skipped.

    A private file that was rejected becomes a skip too, since an archive lists its rejects by name.
    """
    privacy = Privacy(found.asked_for)
    for number, remark in enumerate(found.remarks):
        if isinstance(remark, Reject):
            rule = privacy.rule_for(remark.key)
            if rule:
                found.remarks[number] = Skip(remark.key, rule)
    public_files = []
    for file in found.files:
        link_target = _target_of(file, found.links) if found.links else ""
        rule = privacy.rule_for(file.name, file.size, link_target)
        if not rule:
            public_files.append(file)
        elif is_junk(file.name):
            found.remarks.append(Skip(file.name, JUNK))
        else:
            found.remarks.append(Skip(file.name, rule))
    found.files = public_files
    # A key may lie under any name, so the content of stray files is searched too.
    secret_files = [file for file in _strays(public_files) if not privacy.names(file.name) and _is_secret(file)]
    found.leave_out(secret_files, SECRET)


def _strays(files: list[SourceFile]) -> list[SourceFile]:
    """Return the small local files, other than media, that are worth searching for secrets.

    Where over 100 files share a depth and an extension, they are the dataset's own texts or sidecars, and are not
    returned.
    """
    by_depth_and_extension: defaultdict[tuple[int, str], list[SourceFile]] = defaultdict(list)
    for file in files:
        if file.size <= SMALL_BYTES and not file.remote and field_of(file.name) not in MEDIA_FIELDS:
            by_depth_and_extension[file.name.count("/"), split_extension(file.name)[1]].append(file)
    return [file for alike in by_depth_and_extension.values() if len(alike) <= _MOST_STRAYS for file in alike]


def _is_secret(file: SourceFile) -> bool:
    """Tell whether the start of a file holds a key or a token."""
    # A file that cannot be read is reported later, by the source's reader.
    with suppress(OSError, SourceError), file.open() as stream, file.explaining_damage():
        return holds_a_secret(stream.read(SMALL_BYTES))
    return False


def _links_to(file: SourceFile, links: dict[str, str]) -> list[str]:
    """Return the paths of the links by which a file is reached, the nearest to the file first."""
    paths = []
    path = file.path
    while path:
        if file.root + path in links:
            paths.append(path)
        path = posixpath.dirname(path)
    return paths


def _target_of(file: SourceFile, links: dict[str, str]) -> str:
    """Return the real path of a file that is reached through one of `links`, and "" for any other file."""
    if file.member:
        return ""
    paths = _links_to(file, links)
    if not paths:
        return ""
    return links[file.root + paths[0]] + file.path.removeprefix(paths[0])


def _links_followed(found: SourceFiles) -> list[Notice]:
    """Return a notice for each outermost link that leads out of the source and through which a file was taken."""
    if not found.links:
        return []
    names = set()
    for file in found.files:
        paths = _links_to(file, found.links)
        if paths:
            names.add(file.name.removesuffix(file.path) + paths[-1])
    return [Notice(name, OUTSIDE) for name in sorted(names)]


def is_one_container(found: SourceFiles) -> bool:
    """Tell whether the source is a single zip or tar. `source.include` then chooses among its members."""
    return len(found.files) == 1 and inner_extension(found.files[0].name) in ("zip", "tar")


def _find(path: str, settings: SourceSettings, build_paths: Collection[str]) -> SourceFiles:
    """Return the files at one of a source's paths: in a bucket, on a web server, or on this machine."""
    if is_s3(path):
        from nra_writer.sources.discovery.s3 import find_in_bucket

        return find_in_bucket(path, build_paths)
    if is_remote(path):
        from nra_writer.sources.discovery.urls import find_at_urls

        return find_at_urls(path)
    if "://" in path and not os.path.lexists(path):
        raise UsageError(f"{public_address(path)} cannot be read. A source is local, or at http(s)://, s3:// or hf://.")
    return _find_local(path, settings, build_paths)


def _find_local(path: str, settings: SourceSettings, build_paths: Collection[str]) -> SourceFiles:
    """Return the files at a local path, which may be a file, a folder, a glob or a brace pattern.

    A name that exists is never taken for a pattern. Raise if a folder that may hold wanted files cannot be read.
    """
    root, rest = _existing_part(os.path.abspath(os.path.expanduser(path)))
    if printable(root) != root:
        raise SourceError(f"The path {printable(root)} is not UTF-8. Rename the folder, or reach it by a link.")
    names = [rest] if os.path.lexists(root + rest) else expand_braces(rest)
    globs = [name for name in names if is_glob(name) and not os.path.lexists(root + name)]
    asked_for = [name if name in globs else glob_for(name) for name in names]
    privacy = Privacy([*asked_for, *(settings.include or ())])
    walk = Walk(root, build_paths, privacy)
    if globs:
        _add_matches(walk, globs, path)
    for name in names:
        if name not in globs:
            _add_named(walk, root, name)
    closed = [
        folder
        for folder in walk.closed_folders
        if not _excluded(settings)(folder.key) and privacy.may_ask_for_files_in(folder.key)
    ]
    if closed:
        # Nobody can tell how many samples an unreadable folder holds, so it cannot be counted as one reject.
        raise SourceError(
            f"The folder {root}{closed[0].key} cannot be read: {closed[0].reason}. "
            "Fix its permissions, or list it in source.exclude.",
            settings=["exclude"],
        )
    walk.remarks += [Skip(folder.key, privacy.rule_for(folder.key) or _EXCLUDED) for folder in walk.closed_folders]
    if globs:
        walk.files.sort(key=attrgetter("name"))
    origin = os.path.basename(root[:-1])
    if rest:
        origin += f"/{printable(rest)}"
    remarks = sorted(walk.remarks, key=attrgetter("key"))
    return SourceFiles(walk.files, origin, remarks=[*remarks], asked_for=asked_for, links=walk.links)


def _existing_part(path: str) -> tuple[str, str]:
    """Split an absolute path into its deepest folder that exists, with a final slash, and the rest.

    Only the rest can be a pattern, so a folder may have `[` or `*` in its name.
    """
    folder = path
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return os.path.join(folder, ""), path[len(folder) :].lstrip("/")


def _add_matches(walk: Walk, globs: list[str], path: str) -> None:
    """Walk the folders that could hold a match, and keep only the files that match a glob. Raise if none does."""
    walk.add_folder(enter=folder_matcher(globs))
    matches = matcher(globs)
    walk.files = [file for file in walk.files if matches(file.name)]
    walk.remarks = [remark for remark in walk.remarks if matches(remark.key)]
    if not walk.files and not walk.remarks and not walk.closed_folders:
        raise UsageError(f"No file matches {printable(path)}. Check the pattern.")


def _add_named(walk: Walk, root: str, name: str) -> None:
    """Add a file to the walk, or all the files under a folder in the order of their names. Raise if it is missing."""
    if os.path.isdir(root + name):
        first = len(walk.files)
        walk.add_folder(name)
        walk.files[first:] = sorted(walk.files[first:], key=attrgetter("name"))
        return
    try:
        walk.add_file(name, os.stat(root + name))
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(
            f"{printable(root + name)} does not exist. Check the path. On the Hub, write hf://datasets/ORG/REPO "
            "for a dataset or hf://ORG/REPO for a model."
        ) from None


def _merged(parts: list[SourceFiles]) -> SourceFiles:
    """Merge the files of several paths into one source. A file that two paths reach is taken once."""
    if len(parts) == 1:
        return parts[0]
    origins = list(dict.fromkeys(_origin_of_folder(part.origin) for part in parts))
    found = SourceFiles([], ", ".join(origins[:10]))
    by_location: dict[str, SourceFile] = {}
    for part in parts:
        found.remarks += part.remarks
        found.asked_for += part.asked_for
        found.links |= part.links
        for file in part.files:
            by_location.setdefault(file.location, file)
    found.files = list(by_location.values())
    _keep_folders_apart(found)
    return found


def _origin_of_folder(origin: str) -> str:
    """Return a local origin without the file or the pattern after its folder, and a remote origin as it is."""
    return origin if "://" in origin else origin.partition("/")[0]


def _keep_folders_apart(found: SourceFiles) -> None:
    """Start each file's name with that of its source folder, if the folders are splits or their files' stems clash."""
    by_folder: dict[str, list[SourceFile]] = {}
    for file in found.files:
        # A file at a plain URL has its whole address in `root`.
        folder = file.root if file.path else public_address(file.root).removesuffix(file.name)
        by_folder.setdefault(folder, []).append(file)
    if len(by_folder) < 2:
        return
    names = [folder.rstrip("/").rpartition("/")[2] or "source" for folder in by_folder]
    stems = [{split_extension(file.name)[0] for file in files} for files in by_folder.values()]
    stems_clash = sum(map(len, stems)) != len(set().union(*stems))
    # Folders that are splits keep their names, since a file's id is where the stock client finds its split.
    are_splits = len(splits_among(names)) == len(set(names))
    if not are_splits and not stems_clash:
        found.remarks.append(Notice(found.origin, "folders merged without their names: name their parent to keep them"))
        return
    found.prefixed = not are_splits
    prefixes: set[str] = set()
    for name, files in zip(names, by_folder.values(), strict=True):
        prefix = name
        number = 1
        while prefix in prefixes:
            number += 1
            prefix = f"{name}-{number}"
        prefixes.add(prefix)
        for file in files:
            file.name = f"{prefix}/{file.name}"
    # The files that a path asked for are one folder further down. A hidden folder that a path names was asked for too.
    found.asked_for = [*(f"**/{glob}" for glob in found.asked_for if glob), *map(glob_for, prefixes)]


def _excluded(settings: SourceSettings) -> Callable[[str], object]:
    """Return a function that tells whether `source.exclude` matches a path."""
    return matcher([glob for pattern in settings.exclude or () for glob in expand_braces(pattern)], anywhere=True)


def apply_filters(found: SourceFiles, settings: SourceSettings) -> None:
    """Skip the files that `source.include` or `source.exclude` leaves out, and junk such as `.DS_Store`.

    A rejected file that the filters leave out becomes a skip too.
    """
    if settings.include or settings.exclude:
        included = matcher([glob for text in settings.include or ["*"] for glob in expand_braces(text)], anywhere=True)
        excluded = _excluded(settings)

        def unwanted(name: str) -> bool:
            return not included(name) or bool(excluded(name))

        found.remarks = list(found.remarks)
        for number, remark in enumerate(found.remarks):
            if isinstance(remark, Reject) and unwanted(remark.key):
                found.remarks[number] = Skip(remark.key, _EXCLUDED)
        found.leave_out((file for file in found.files if unwanted(file.name)), _EXCLUDED)
    found.leave_out((file for file in found.files if is_junk(file.name)), JUNK)
