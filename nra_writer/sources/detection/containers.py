"""A zip, or a tar that is no WebDataset, stands for the folder that it holds. This lists its members as files."""

import posixpath
import re
import stat
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from typing import BinaryIO, NamedTuple

from msgspec.structs import replace

from nra_reader.errors import DamagedShardError, SourceError
from nra_reader.limits import MAX_CONTAINER_MEMBERS, MAX_UNPACKING_RATIO, MiB
from nra_reader.units import format_size
from nra_writer.formats import MEDIA_FIELDS, TABLE_EXTENSIONS, field_of, inner_extension, is_documentation
from nra_writer.manifest.source import SourceSettings
from nra_writer.sample import Reject, Skip
from nra_writer.sources.containers import tar
from nra_writer.sources.containers.members import Member
from nra_writer.sources.containers.streams import UNPACKING_ERRORS, unpacked
from nra_writer.sources.detection.words import is_code, is_figure
from nra_writer.sources.discovery.locate import apply_filters, is_one_container, leave_out_private
from nra_writer.sources.discovery.private import glob_for
from nra_writer.sources.discovery.walk import JUNK, TOOL_FOLDERS, is_junk, printable
from nra_writer.sources.files import SourceFile, SourceFiles, local_copy

_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ZIP_ENCRYPTED_FLAG = 1
_ALWAYS_ALLOWED_BYTES = 256 * MiB
_MEMBERS_PEEKED_AT = 64
_NO_LIMIT = 1 << 62
_NEVER_ALONE_IN_A_SHARD = (*TABLE_EXTENSIONS, "safetensors", "zip", "tar")


class _ContainerEntry(NamedTuple):
    """A file as a zip or a tar lists it."""

    name: str
    size: int
    # Where its bytes lie in the container. A link or a device has none.
    member: Member | None


def open_containers(
    found: SourceFiles, containers: list[SourceFile], settings: SourceSettings, kind: str | None
) -> list[str]:
    """Replace these zips and tars in `found` by their members, and return the names of those that were opened.

    WebDataset shards stay closed, and so does a container of media that lies beside loose media.
    """
    tars = [file for file in containers if inner_extension(file.name) == "tar"]
    has_loose_media = any(field_of(file.name) in MEDIA_FIELDS and not is_figure(file.name) for file in found.files)
    if kind is None and tars and not has_loose_media and _are_webdataset_shards(tars):
        return []
    # `include` picks the members of a lone container. Among other files, it has already picked the containers.
    filters = settings if is_one_container(found) else replace(settings, include=None)
    opened: list[tuple[SourceFile, list[_ContainerEntry]]] = []
    for container in containers:
        entries = _tar_entries(container) if container in tars else _zip_entries(container, settings)
        is_backup = has_loose_media and any(field_of(entry.name) in MEDIA_FIELDS for entry in entries)
        if not is_backup:
            opened.append((container, entries))
    pieces = _pieces_of_one_folder(opened)
    members: list[SourceFile] = []
    for container, entries in opened:
        is_alone = all(file is container or _is_project_file(file.name) for file in found.files[:100])
        members += _members_as_files(container, entries, found, is_alone=is_alone, is_piece=container.name in pieces)
    opened_names = {container.name for container, _ in opened}
    loose = [file for file in found.files if file.name not in opened_names]
    found.files = sorted([*loose, *members], key=lambda file: file.name) if opened else loose
    leave_out_private(found)
    _require_no_copy(loose, [file for file in found.files if file.member])
    apply_filters(found, filters)
    return sorted(opened_names)


def _is_project_file(name: str) -> bool:
    """Tell whether a file is named like documentation, a script or a figure, and so is no data."""
    return is_documentation(name) or is_code(name) or is_figure(name)


def _pieces_of_one_folder(opened: list[tuple[SourceFile, list[_ContainerEntry]]]) -> set[str]:
    """Return the names of the containers that each hold some of one folder, as the zips of a large download do.

    Their names differ only in numbers, and they share a top folder.
    """
    series: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for container, entries in opened:
        name_without_numbers = re.sub(r"\d+| ?\(\d+\)", "", container.name)
        paths = (_normalized(entry.name) for entry in entries if not is_junk(entry.name))
        for top_folder in {path.partition("/")[0] for path in paths if "/" in path}:
            series[name_without_numbers, top_folder].append(container.name)
    return {name for names in series.values() if len(names) > 1 for name in names}


def _are_webdataset_shards(tars: list[SourceFile]) -> bool:
    """Tell whether tars are WebDataset shards, and not packed folders. Raise if they could be either.

    Numbered tars are shards. Otherwise the first tar's members decide: shards hold no lone table, and have either all
    their files in one folder, or several files for each sample and no entries for folders.
    """
    series_sizes = Counter(re.sub(r"\d+", "0", file.name) for file in tars)
    if max(series_sizes.values()) > 1:
        return True
    first_entries: list[tar.TarEntry] = []
    with suppress(tar.TarDamage, *UNPACKING_ERRORS), tars[0].open() as file:
        first_entries += islice(tar.members(unpacked(file), _NO_LIMIT), _MEMBERS_PEEKED_AT)
    has_more = len(first_entries) == _MEMBERS_PEEKED_AT
    names = [_decoded(entry.name) for entry in first_entries if entry.kind == tar.FILE]
    names = [name for name in names if not is_junk(name)]
    if has_more and not _samples_have_several_files(names) and any("/" in _normalized(name) for name in names):
        # One class may fill the start of a tar, so all of it is listed.
        with suppress(DamagedShardError):
            names = [entry.name for entry in _tar_entries(tars[0]) if not is_junk(entry.name)]
    names = [_normalized(name) for name in names]
    if _has_lone_table(names, last_may_be_incomplete=has_more):
        return False
    if len({posixpath.dirname(name) for name in names if not is_documentation(name)}) < 2:
        return True
    if not _samples_have_several_files(names) or any(entry.kind == tar.FOLDER for entry in first_entries):
        return False
    if not any(name.endswith((".cls", ".json")) for name in names):
        raise SourceError(
            f"{tars[0].name} could be a WebDataset shard, whose folders only belong to its keys, or a folder, whose "
            "folders are splits and classes. Set source.kind to webdataset or to folder.",
            settings=["kind"],
        )
    return True


def _has_lone_table(names: list[str], *, last_may_be_incomplete: bool) -> bool:
    """Tell whether a tar's members include a table, weights or a container with no other file of its sample key.

    Such a file is no part of a WebDataset sample. Lone JSON counts too, in a tar of only a few separate files.
    """
    files_per_key = Counter(map(_webdataset_key, names))
    lone = [name for name in names if files_per_key[_webdataset_key(name)] == 1]
    # The other files of the last sample may lie beyond the members that were listed.
    surely_lone = lone[:-1] if last_may_be_incomplete else lone
    if any(inner_extension(name) in _NEVER_ALONE_IN_A_SHARD for name in surely_lone):
        return True
    return len(lone) <= 8 and not _samples_have_several_files(names) and any(name.endswith(".json") for name in lone)


def _webdataset_key(name: str) -> str:
    """Return what WebDataset groups a tar's members by: the path up to the first dot of the file's name."""
    folder, base = posixpath.split(name)
    return f"{folder}/{base.partition('.')[0]}"


def _samples_have_several_files(names: list[str]) -> bool:
    """Tell whether many of a tar's members share their WebDataset sample with another, as 1.jpg and 1.cls do."""
    return 0 < len(set(map(_webdataset_key, names))) <= 0.75 * len(names)


def _decoded(name: bytes) -> str:
    """Return a tar member's name as text. Bytes that are not UTF-8 are kept, so that a reject can name it."""
    return name.decode(errors="surrogateescape")


def _normalized(name: str) -> str:
    """Return a member's path without empty steps and `.`: `a/b` for `./a//b`."""
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def _zip_entries(container: SourceFile, settings: SourceSettings) -> list[_ContainerEntry]:
    """Return a zip's files in the order of their bytes. Raise if it is damaged, has a password or is a zip bomb."""
    # The format's own default is cp437, but tools write UTF-8 without saying so, or their system's encoding.
    encoding = settings.zip_encoding or "utf-8"
    try:
        with container.open() as file, zipfile.ZipFile(file, metadata_encoding=encoding) as opened:
            infos = sorted(opened.infolist(), key=lambda info: info.header_offset)
    except UnicodeError:
        raise SourceError(
            f"{container.name} has names that are not {settings.zip_encoding or 'UTF-8'}. Set source.zip_encoding to "
            "theirs, which from Windows is often cp437, cp850, cp932 or gbk, or unpack it.",
            settings=["zip_encoding"],
        ) from None
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        raise _unreadable(container, f"it is cut short, damaged, or no zip ({error})") from None
    offsets = [*(info.header_offset for info in infos), container.size]
    for info, next_offset in zip(infos, offsets[1:], strict=True):
        if info.flag_bits & _ZIP_ENCRYPTED_FLAG or info.compress_type not in _ZIP_METHODS:
            raise _unreadable(container, f"{info.filename} has a password, or a rare compression such as Deflate64")
        if info.header_offset < 0 or info.header_offset + info.compress_size > next_offset:
            raise _unreadable(container, "its members overlap, as in a zip bomb")
    _require_within_limits(container, len(infos), sum(info.file_size for info in infos))
    entries = []
    for info in infos:
        name = info.filename.replace("\\", "/")
        if name.endswith("/"):
            continue
        unix_mode = info.external_attr >> 16
        member = None
        if not stat.S_ISLNK(unix_mode):
            member = Member(container.size, info.header_offset, info.compress_size, info.compress_type, info.CRC)
        entries.append(_ContainerEntry(name, info.file_size, member))
    return entries


def _tar_entries(container: SourceFile) -> list[_ContainerEntry]:
    """Read through a tar and return its files. Raise if it is damaged, or unpacks past the limits.

    A remote tar is downloaded first. A hard link gets the bytes of the file that it points to.
    """
    # As in tar itself, a later member replaces an earlier one of its name.
    entries: dict[str, _ContainerEntry] = {}
    total_size = 0
    downloaded = local_copy(container.downloads[0]) if container.remote else None
    with container.open(downloaded) as file:
        content = unpacked(file)
        stream = content if content is file else _SizeLimitedStream(content, container)
        try:
            for header in tar.members(stream, _NO_LIMIT):  # type: ignore[arg-type]
                total_size += header.size
                _require_within_limits(container, len(entries), total_size)
                if header.kind == tar.FOLDER:
                    continue
                name = _decoded(header.name)
                size = header.size
                member = None
                if header.kind == tar.FILE:
                    member = Member(container.size, header.start, header.stored_size, stretches=header.stretches)
                elif header.kind == tar.HARD_LINK:
                    target = entries.get(_normalized(_decoded(header.link)))
                    if target:
                        size = target.size
                        member = target.member
                entries[_normalized(name)] = _ContainerEntry(name, size, member)
        except tar.TarDamage as damage:
            raise _unreadable(container, f"at byte {damage.offset:,}, {damage}") from None
        except UNPACKING_ERRORS as damage:
            raise _unreadable(container, f"it is damaged ({damage})") from None
    if isinstance(stream, _SizeLimitedStream):
        for entry in entries.values():
            if entry.member:
                entry.member.unpacked_container_size = stream.size
    return list(entries.values())


class _SizeLimitedStream:
    """A compressed tar's content, which counts the unpacked bytes and raises once they pass the limit."""

    def __init__(self, stream: BinaryIO, container: SourceFile) -> None:
        self._read = stream.read
        self._container = container
        self.size = 0

    def seekable(self) -> bool:
        """Return False, so that the tar parser reads every byte through `read`, where it is counted."""
        return False

    def read(self, size: int) -> bytes:
        """Return the next unpacked bytes, and raise if the container has now unpacked to more than its limit."""
        content = self._read(size)
        self.size += len(content)
        _require_within_limits(self._container, 0, self.size)
        return bytes(content)


def _members_as_files(
    container: SourceFile, entries: list[_ContainerEntry], found: SourceFiles, *, is_alone: bool, is_piece: bool
) -> Iterator[SourceFile]:
    """Yield a container's entries as files of the source, and add a remark to `found` for each that cannot be one.

    The members of `a/b.zip` lie in `a/b/`. They lie at the top if the container `is_alone` in the source, and in `a/`
    if it `is_piece` of a folder that several containers share.
    """
    for entry in entries:
        if ".." in entry.name.split("/") or re.match(r"/|[A-Za-z]:/", entry.name):
            raise _unreadable(container, f"its member {printable(entry.name)!r} has a path that leads out of it")
    names = [_normalized(entry.name) for entry in entries]
    for name, next_name in pairwise(sorted(names)):
        if name == next_name:
            raise _unreadable(container, f"it holds {printable(name)} twice, and nothing tells which is meant")

    stem = re.sub(r"(?i)\.(zip|tgz|tbz2|txz|tar(\.\w+)?)$", "", container.name)
    own_name = posixpath.basename(stem)
    data_names = [name for name in names if not is_junk(name)]
    # A folder that was zipped with its name, and a file that was zipped under its own, are not wrapped once more.
    repeated_folder = ""
    if not is_piece and all(name.startswith(f"{own_name}/") for name in data_names):
        repeated_folder = f"{own_name}/"
    if is_alone:
        prefix = ""
    elif is_piece or data_names == [own_name]:
        prefix = posixpath.join(posixpath.dirname(stem), "")
    else:
        prefix = f"{stem}/"
        # The container was taken, so its own name hides none of its members.
        found.asked_for.append(glob_for(stem))

    for name, entry in zip(names, entries, strict=True):
        path = prefix + name.removeprefix(repeated_folder)
        if entry.member is None:
            found.remarks.append(Reject(printable(path), "it is a link or a device"))
        elif printable(path) != path:
            found.remarks.append(Reject(printable(path), "its name is not UTF-8, which the format needs"))
        elif not TOOL_FOLDERS.isdisjoint(path.split("/")[:-1]):
            found.remarks.append(Skip(path, JUNK))
        else:
            if found.splits and container.name in found.splits:
                found.splits[path] = found.splits[container.name]
            yield SourceFile(path, entry.size, container.stamp, container.root, container.path, entry.member)


def _require_no_copy(loose: list[SourceFile], members: list[SourceFile]) -> None:
    """Raise if a container's member seems to be in the source twice, as it is when a zip lies beside its own contents.

    A copy is a loose file with the same name and size in any folder, or any file with the same path.
    """
    loose_by_name_and_size = {
        (posixpath.basename(file.name), file.size): file for file in loose if not is_documentation(file.name)
    }
    by_path = {file.name: file for file in loose}
    for file in members:
        copy = loose_by_name_and_size.get((posixpath.basename(file.name), file.size)) or by_path.get(file.name)
        if copy:
            raise SourceError(
                f"{copy.name} is there both {_place_of(copy)} and {_place_of(file)}, and would be read twice. "
                "Name one of the two as the source, or leave the other out with source.exclude.",
                settings=["exclude"],
            )
        by_path[file.name] = file


def _place_of(file: SourceFile) -> str:
    """Return where a file lies, for a message: `loose`, or `in photos.zip`."""
    if not file.member:
        return "loose"
    return f"in {posixpath.basename(file.path) or 'a container'}"


def _require_within_limits(container: SourceFile, member_count: int, unpacked_size: int) -> None:
    """Raise if a container has too many members or unpacks to too many times its size, as a zip bomb does."""
    if member_count > MAX_CONTAINER_MEMBERS:
        raise _unreadable(container, f"it has more than the limit of {MAX_CONTAINER_MEMBERS:,} members")
    if unpacked_size > max(_ALWAYS_ALLOWED_BYTES, MAX_UNPACKING_RATIO * container.size):
        raise _unreadable(
            container,
            f"it unpacks to {format_size(unpacked_size)}, past the limit of {MAX_UNPACKING_RATIO} times its size",
        )


def _unreadable(container: SourceFile, cause: str) -> DamagedShardError:
    """Return the error for a zip or a tar that cannot be read as a folder, with what the user can do about it."""
    return DamagedShardError(
        f"{container.name} cannot be read as a folder: {cause}. Fetch it again; or, if you trust it, unpack it and "
        "name the folder. To store it as one file, set source.unit to file.",
        settings=["unit"],
    )
