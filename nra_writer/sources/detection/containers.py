"""A zip, or a tar that is no WebDataset, stands for the folder that it holds."""

import posixpath
import re
import stat
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, pairwise
from typing import BinaryIO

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
_ALWAYS_ALLOWED_BYTES = 256 * MiB
_MEMBERS_PEEKED_AT = 64
# A name, its size, and where it lies. A link or a device lies nowhere.
_Entry = tuple[str, int, Member | None]


def open_containers(
    found: SourceFiles, containers: list[SourceFile], settings: SourceSettings, kind: str | None
) -> list[str]:
    """Puts each one's members in its place, and returns the names of those that it opened."""
    tars = [file for file in containers if inner_extension(file.name) == "tar"]
    has_media = any(field_of(file.name) in MEDIA_FIELDS and not is_figure(file.name) for file in found.files)
    if kind is None and tars and not has_media and _are_shards(tars):
        return []
    filters = settings if is_one_container(found) else replace(settings, include=None)
    opened: list[tuple[SourceFile, list[_Entry]]] = []
    for container in containers:
        entries = _zip_entries(container, settings) if container not in tars else _tar_entries(container)
        # Among loose media it is more likely a backup of them.
        if not (has_media and any(field_of(name) in MEDIA_FIELDS for name, _, _ in entries)):
            opened.append((container, entries))
    pieces = _pieces_of_one_folder(opened)
    members: list[SourceFile] = []
    for container, entries in opened:
        is_alone = all(file is container or _is_stray(file.name) for file in found.files[:100])
        members += _members(container, entries, found, is_alone=is_alone, is_piece=container.name in pieces)
    names = {container.name for container, _ in opened}
    loose = [file for file in found.files if file.name not in names]
    found.files = sorted([*loose, *members], key=lambda file: file.name) if opened else loose
    leave_out_private(found)
    _require_no_copy(loose, [file for file in found.files if file.member])
    apply_filters(found, filters)
    return sorted(names)


def _is_stray(name: str) -> bool:
    return is_documentation(name) or is_code(name) or is_figure(name)


def _pieces_of_one_folder(opened: list[tuple[SourceFile, list[_Entry]]]) -> set[str]:
    """Return the containers that each hold some of one folder, as the zips of a large download do.

    Their names differ only in numbers, and they share a top folder.
    """
    series: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for container, entries in opened:
        paths = (_inside(name) for name, _, _ in entries if not is_junk(name))
        for top in {path.partition("/")[0] for path in paths if "/" in path}:
            series[re.sub(r"\d+| ?\(\d+\)", "", container.name), top].append(container.name)
    return {name for names in series.values() if len(names) > 1 for name in names}


def _are_shards(tars: list[SourceFile]) -> bool:
    if len(tars) > 1 and max(Counter(re.sub(r"\d+", "0", file.name) for file in tars).values()) > 1:
        return True
    entries: list[tar.TarEntry] = []
    with suppress(tar.TarDamage, *UNPACKING_ERRORS), tars[0].open() as file:
        entries += islice(tar.members(unpacked(file), 1 << 62), _MEMBERS_PEEKED_AT)
    names = [name for one in entries if one.kind == tar.FILE and not is_junk(name := _decoded(one.name))]
    if len(entries) == _MEMBERS_PEEKED_AT and not _has_sidecars(names) and any("/" in _inside(name) for name in names):
        # One class may fill the start of a tar.
        with suppress(DamagedShardError):
            names = [name for name, _, _ in _tar_entries(tars[0]) if not is_junk(name)]
    names = [_inside(name) for name in names]
    stems = Counter(map(_stem, names))
    lone = [name for name in names if stems[_stem(name)] == 1]
    is_table = (
        inner_extension(name) in (*TABLE_EXTENSIONS, "safetensors", "zip", "tar")
        for name in lone[: -1 if len(entries) == _MEMBERS_PEEKED_AT else None]
    )
    if any(is_table) or (
        0 < len(lone) <= 8 and not _has_sidecars(names) and any(name.endswith(".json") for name in lone)
    ):
        return False
    if len({posixpath.dirname(name) for name in names if not is_documentation(name)}) < 2:
        return True
    if not _has_sidecars(names) or any(one.kind == tar.FOLDER for one in entries):
        return False
    if not any(name.endswith((".cls", ".json")) for name in names):
        raise SourceError(
            f"{tars[0].name} could be a WebDataset shard, whose folders only belong to its keys, or a folder, whose "
            "folders are splits and classes. Set source.kind to webdataset or to folder.",
            settings=["kind"],
        )
    return True


def _stem(name: str) -> str:
    folder, base = posixpath.split(name)
    return f"{folder}/{base.partition('.')[0]}"


def _has_sidecars(names: list[str]) -> bool:
    """Whether most samples have several members, as WebDataset groups them."""
    return 0 < len(set(map(_stem, names))) <= 0.75 * len(names)


def _decoded(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def _inside(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def _zip_entries(container: SourceFile, settings: SourceSettings) -> list[_Entry]:
    def listed(encoding: str) -> list[zipfile.ZipInfo]:
        with container.open() as file, zipfile.ZipFile(file, metadata_encoding=encoding) as opened:
            return sorted(opened.infolist(), key=lambda one: one.header_offset)

    try:
        # The format's own default is cp437, but tools write UTF-8 without saying so, or their system's encoding.
        infos = listed(settings.zip_encoding or "utf-8")
    except UnicodeError:
        raise SourceError(
            f"{container.name} has names that are not {settings.zip_encoding or 'UTF-8'}. Set source.zip_encoding to "
            "theirs, which from Windows is often cp437, cp850, cp932 or gbk, or unpack it.",
            settings=["zip_encoding"],
        ) from None
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        raise _unreadable(container, f"it is cut short, damaged, or no zip ({error})") from None
    ends = [*(one.header_offset for one in infos[1:]), container.size]
    for info, end in zip(infos, ends[: len(infos)], strict=True):
        if info.flag_bits & 1 or info.compress_type not in _ZIP_METHODS:
            raise _unreadable(container, f"{info.filename} has a password, or a rare compression such as Deflate64")
        if info.header_offset < 0 or info.header_offset + info.compress_size > end:
            raise _unreadable(container, "its members overlap, as in a zip bomb")
    _require_modest(container, len(infos), sum(one.file_size for one in infos))
    return [
        (
            info.filename.replace("\\", "/"),
            info.file_size,
            None
            if stat.S_ISLNK(info.external_attr >> 16)
            else Member(container.size, info.header_offset, info.compress_size, info.compress_type, info.CRC),
        )
        for info in infos
        if not info.filename.endswith(("/", "\\"))
    ]


def _tar_entries(container: SourceFile) -> list[_Entry]:
    entries: dict[str, _Entry] = {}
    total = 0
    with container.open(local_copy(container.downloads[0]) if container.remote else None) as file:
        stream = unpacked(file)
        counted = stream if stream is file else _Counted(stream, container)
        try:
            for one in tar.members(counted, 1 << 62):  # type: ignore[arg-type]
                _require_modest(container, len(entries), total := total + one.size)
                name, member = (
                    _decoded(one.name),
                    Member(container.size, one.start, one.stored_size, stretches=one.stretches),
                )
                target = entries.get(_inside(_decoded(one.link))) if one.kind == tar.HARD_LINK else None
                if one.kind != tar.FOLDER:
                    # As tar itself has it, a later member replaces an earlier one of its name.
                    entries[_inside(name)] = (
                        name,
                        *(target[1:] if target else (one.size, member if one.kind == tar.FILE else None)),
                    )
        except tar.TarDamage as damage:
            raise _unreadable(container, f"at byte {damage.offset:,}, {damage}") from None
        except UNPACKING_ERRORS as damage:
            raise _unreadable(container, f"it is damaged ({damage})") from None
    for _, _, inside in entries.values():
        if inside and isinstance(counted, _Counted):
            inside.unpacked_container_size = counted.size
    return list(entries.values())


class _Counted:
    """A compressed tar's content. It cannot seek, so that all of it passes here."""

    def __init__(self, stream: BinaryIO, container: SourceFile) -> None:
        self._read, self._container, self.size = stream.read, container, 0

    def seekable(self) -> bool:
        return False

    def read(self, size: int) -> bytes:
        self.size += len(content := self._read(size))
        _require_modest(self._container, 0, self.size)
        return bytes(content)


def _members(
    container: SourceFile, entries: list[_Entry], found: SourceFiles, *, is_alone: bool, is_piece: bool
) -> Iterator[SourceFile]:
    for name, _, _ in entries:
        if ".." in name.split("/") or re.match(r"/|[A-Za-z]:/", name):
            raise _unreadable(container, f"its member {printable(name)!r} has a path that leads out of it")
    names = [_inside(name) for name, _, _ in entries]
    if twice := [one for one, other in pairwise(sorted(names)) if one == other]:
        raise _unreadable(container, f"it holds {printable(twice[0])} twice, and nothing tells which is meant")
    stem = re.sub(r"(?i)\.(zip|tgz|tbz2|txz|tar(\.\w+)?)$", "", container.name)
    real = [name for name in names if not is_junk(name)]
    # A folder that was zipped with its name, and a file that was zipped under its own, are not wrapped once more.
    top = f"{posixpath.basename(stem)}/"
    top = top if not is_piece and all(name.startswith(top) for name in real) else ""
    prefix = f"{stem}/"
    if is_alone:
        prefix = ""
    elif is_piece or real == [posixpath.basename(stem)]:
        prefix = posixpath.join(posixpath.dirname(stem), "")
    if prefix == f"{stem}/":
        # The container was taken, so its own name hides none of its members.
        found.asked_for.append(glob_for(stem))
    for name, (_, size, member) in zip(names, entries, strict=True):
        path = prefix + name.removeprefix(top)
        file = SourceFile(path, size, container.stamp, container.root, container.path, member)
        if printable(path) != path or member is None:
            why = "it is a link or a device" if member is None else "its name is not UTF-8, which the format needs"
            found.remarks.append(Reject(printable(path), why))
        elif not TOOL_FOLDERS.isdisjoint(path.split("/")[:-1]):
            found.remarks.append(Skip(path, JUNK))
        else:
            if found.splits and container.name in found.splits:
                found.splits[path] = found.splits[container.name]
            yield file


def _require_no_copy(loose: list[SourceFile], members: list[SourceFile]) -> None:
    known = {(posixpath.basename(file.name), file.size): file for file in loose if not is_documentation(file.name)}
    names = {file.name: file for file in loose}
    for file in members:
        if copy := known.get((posixpath.basename(file.name), file.size)) or names.get(file.name):
            raise SourceError(
                f"{copy.name} is there both {_place_of(copy)} and {_place_of(file)}, and would be read twice. "
                "Name one of the two as the source, or leave the other out with source.exclude.",
                settings=["exclude"],
            )
        names[file.name] = file


def _place_of(file: SourceFile) -> str:
    return f"in {posixpath.basename(file.path) or 'a container'}" if file.member else "loose"


def _require_modest(container: SourceFile, members: int, size: int) -> None:
    if members > MAX_CONTAINER_MEMBERS:
        raise _unreadable(container, f"it has more than the limit of {MAX_CONTAINER_MEMBERS:,} members")
    if size > max(_ALWAYS_ALLOWED_BYTES, MAX_UNPACKING_RATIO * container.size):
        raise _unreadable(
            container, f"it unpacks to {format_size(size)}, past the limit of {MAX_UNPACKING_RATIO} times its size"
        )


def _unreadable(container: SourceFile, cause: str) -> DamagedShardError:
    return DamagedShardError(
        f"{container.name} cannot be read as a folder: {cause}. Fetch it again; or, if you trust it, unpack it and "
        "name the folder. To store it as one file, set source.unit to file.",
        settings=["unit"],
    )
