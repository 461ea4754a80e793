"""Finds the files under a prefix in a bucket, as if it were a folder."""

import os
import re
from collections.abc import Collection

from nra_reader.errors import UsageError
from nra_reader.storage import volume_folder
from nra_reader.storage.addresses import S3Address, parse_s3_address
from nra_reader.storage.s3.errors import S3Error
from nra_writer.net import bucket
from nra_writer.net.bucket import STATE_FOLDER, Listed
from nra_writer.sample import Reject, Skip
from nra_writer.sources.discovery.patterns import expand_braces, is_glob, matcher
from nra_writer.sources.discovery.private import glob_for
from nra_writer.sources.discovery.walk import JUNK, TOOL_FOLDERS
from nra_writer.sources.files import SourceFile, SourceFiles


def find_in_bucket(path: str, build_paths: Collection[str] = ()) -> SourceFiles:
    """List the objects at an `s3://` address, which names a folder, an object or a pattern.

    `build_paths` may hold the addresses of archives that the build writes. These are passed over, and so is any folder
    that holds a build's state.
    """
    address = parse_s3_address(path)
    named = _named(address)
    folder, objects = named or _matching(address)
    rest = address.key[len(folder.child("").key) :]
    root = str(folder.child(""))
    glob = glob_for(rest) if named else rest
    found = SourceFiles([], str(address).rstrip("/"), asked_for=[glob])
    folders_with_state = {name.partition(f"/{STATE_FOLDER}/")[0] for name in objects if f"/{STATE_FOLDER}/" in name}
    skipped_prefixes = (f"{STATE_FOLDER}/", *(f"{name}/" for name in folders_with_state))
    skipped_prefixes += tuple(
        f"{volume_folder(build_path).removeprefix(root)}/" for build_path in build_paths if build_path.startswith(root)
    )
    tool_folders = set()
    # Not every store lists in the order of the whole keys.
    for name, listed in sorted(objects.items()):
        parts = name.split("/")
        # Web consoles make an empty object for each folder.
        is_folder_marker = not parts[-1] and not listed.size
        if name.startswith(skipped_prefixes) or root + name in build_paths or is_folder_marker:
            continue
        if not TOOL_FOLDERS.isdisjoint(parts[:-1]):
            depth = next(depth for depth, part in enumerate(parts, 1) if part in TOOL_FOLDERS)
            tool_folders.add("/".join(parts[:depth]))
        elif not {"", ".", ".."}.isdisjoint(parts):
            found.remarks.append(
                Reject(name, "its key is no path, with // or . or .. in it or / at its end: rename it")
            )
        else:
            found.files.append(SourceFile(name, listed.size, listed.etag, root, name))
    found.remarks += [Skip(name, JUNK) for name in sorted(tool_folders)]
    return found


def _named(address: S3Address) -> tuple[S3Address, dict[str, Listed]] | None:
    """Take the address literally, as an object or a prefix. Return its folder and its objects by name, or None.

    An address that exists is no pattern, whatever characters it holds. An object is tried first, since reading one
    needs no permission to list.
    """
    above, _, name = address.key.rpartition("/")
    stored = _object_at(address) if name else None
    if stored:
        return address._replace(key=above), {name: stored}
    prefix = address.child("")
    objects = {key[len(prefix.key) :]: listed for key, listed in bucket.list_prefix(prefix)}
    return (address, objects) if objects or not address.key else None


def _object_at(address: S3Address) -> Listed | None:
    """Return the size and ETag of the object at an address, or None if it is missing, empty or refused."""
    try:
        stored = bucket.head(address)
    except S3Error:
        # The answer to a HEAD gives no reason for a refusal. The listing that is tried next does.
        return None
    return Listed(stored.size, stored.etag) if stored and stored.size else None


def _matching(address: S3Address) -> tuple[S3Address, dict[str, Listed]]:
    """Take the address as a glob or a brace pattern. Return the folder above it, and the matching objects by name.

    Objects of a build's state are returned too, so that the caller can pass over their folders. Raise if nothing
    matches, or if a name that the braces spell out is missing.
    """
    fixed = re.split(r"[*?\[{]", address.key, maxsplit=1)[0]
    if fixed == address.key:
        raise UsageError(f"{address} does not exist: no object has that key, or lies under it. Check the path.")
    # Names start below the last folder that the pattern fixes, as on a disk.
    folder = address._replace(key=fixed.rpartition("/")[0])
    start = len(folder.child("").key)
    patterns = [pattern.rstrip("/") for pattern in expand_braces(address.key[start:])]
    globs = [pattern for pattern in patterns if is_glob(pattern)]
    literal_names = set(patterns) - set(globs)
    matches = matcher(globs)
    starts = [re.split(r"[*?\[]", pattern, maxsplit=1)[0] for pattern in patterns]
    shared_prefix = os.path.commonprefix(starts)  # noqa: RUF071 (a listing's prefix may end inside a name)
    objects = {}
    literals_seen = set()
    for key, listed in bucket.list_prefix(folder.child(shared_prefix)):
        name = key[start:]
        name_and_folders = [name, *(name[: slash.start()] for slash in re.finditer("/", name))]
        literals_matched = literal_names.intersection(name_and_folders)
        if literals_matched or (globs and matches(name)) or f"/{STATE_FOLDER}/" in name:
            objects[name] = listed
            literals_seen |= literals_matched
    if literal_names - literals_seen:
        raise UsageError(
            f"{folder.child(min(literal_names - literals_seen))} does not exist. Check the braces in {address}."
        )
    if not objects:
        raise UsageError(f"No file matches {address}. Check the pattern.")
    return folder, objects
