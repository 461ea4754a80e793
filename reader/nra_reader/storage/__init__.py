"""Byte ranges from a file, an HTTP server, a bucket or the Hub."""

import os
import re

from nra_reader.errors import UsageError
from nra_reader.files import user_path
from nra_reader.storage.addresses import is_hub, is_remote, is_s3, parse_hub_address, parse_s3_address, public_address
from nra_reader.storage.base import ROOT, Range, Storage, volume_folder
from nra_reader.storage.kept import Identify, PinnedStorage
from nra_reader.storage.local import LocalStorage
from nra_reader.storage.members import MemberStorage, split_member_address
from nra_reader.units import parse_size

__all__ = ["ROOT", "Range", "Storage", "open_storage", "volume_folder"]


def open_storage(
    address: str | os.PathLike[str],
    *,
    token: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str = "10GB",
    pin_by: Identify | None = None,
) -> Storage:
    """Return the Storage for an archive's path, or for its http(s)://, s3:// or hf:// address.

    `token` is used for the Hub alone. With `cache_dir`, remote bytes are cached there; a file on disk never is.

    With `pin_by`, which gives an archive's identity, the storage goes on reading the version that it opened after a
    newer one is published. A caller that checks what lies at the address leaves `pin_by` out.
    """
    text = os.fspath(address)
    member = split_member_address(text)
    if member and cache_dir is None:
        root, name = member
        return MemberStorage(open_storage(root, token=token), name)
    if not is_remote(text.strip()):
        # This matches an unknown scheme, and the single slash that pathlib leaves of a URL's two.
        looks_like_url = re.match(r"[a-z][a-z0-9+.-]+://|(https?|hf|s3):/", text, re.IGNORECASE)
        if looks_like_url and not os.path.exists(text):
            shown = public_address(re.sub(r":/+", "://", text, count=1))
            raise UsageError(f"{shown}: name a file, or give an http://, https://, s3:// or hf:// address as a string.")
        path = user_path(text)
        local = LocalStorage(path)
        return PinnedStorage(local, os.path.realpath(path), open_storage, pin_by) if pin_by else local

    # These modules are imported here, so that reading a file on disk does not wait for aiohttp.
    from nra_reader.storage.cache.storage import CachedStorage
    from nra_reader.storage.http.remote import RemoteStorage
    from nra_reader.storage.http.storage import HttpStorage
    from nra_reader.storage.hub.environment import address_of_link
    from nra_reader.storage.hub.storage import HubStorage
    from nra_reader.storage.s3.storage import S3Storage

    text = text.strip()
    storage: RemoteStorage | PinnedStorage
    if is_s3(text):
        storage = S3Storage(parse_s3_address(text))
    else:
        hub_address = parse_hub_address(text) if is_hub(text) else address_of_link(text)
        storage = HubStorage(hub_address, token) if hub_address else HttpStorage(text)
    # The Hub is read at one commit, which never changes.
    if pin_by and not isinstance(storage, HubStorage):
        storage = PinnedStorage(storage, text, open_storage, pin_by)
    if cache_dir is None:
        return storage
    return CachedStorage(storage, user_path(cache_dir).absolute(), parse_size(cache_size))
