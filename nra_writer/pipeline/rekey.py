"""Writing an archive again under another key is a build whose source is that archive."""

import os
from collections.abc import Callable
from pathlib import Path

import nra_reader
from nra_reader.errors import UsageError
from nra_reader.files import write_whole
from nra_reader.format.described import Info
from nra_reader.format.keys import key_path, load_key, make_key
from nra_reader.reading.archive import Archive
from nra_reader.reading.layered_index import LayeredIndex
from nra_reader.units import parse_size
from nra_writer.manifest import Manifest
from nra_writer.manifest.normalize import NormalizeSettings
from nra_writer.manifest.schema import ArchiveSettings
from nra_writer.manifest.source import SourceSettings
from nra_writer.pipeline.run import work_folder_of


def plan_rekey(
    address: str,
    output: Path | str,
    old_key: str | None,
    new_key: str | None,
    allow_unauthenticated: bool,
    announce: Callable[[str], object],
) -> tuple[Manifest, str]:
    """Return the manifest that copies the archive at `address`, and the name of the key to encrypt the copy with.

    If `new_key` is None, a key is made in the key folder. Raise if the archive has the new key already.
    """
    with nra_reader.open(address, key=old_key, allow_unauthenticated=allow_unauthenticated) as archive:
        manifest = manifest_of_copy(address, archive, old_key, allow_unauthenticated)
        current_key = archive.index.content.crypto.key
    if new_key is None:
        new_key = _key_of_this_run(output)
        fingerprint = load_key(new_key).fingerprint
        announce(
            f"The new key is {key_path(new_key)} (fingerprint {fingerprint}). Back it up: no other opens {output}."
        )
    if current_key and current_key.fingerprint == load_key(new_key).fingerprint:
        raise UsageError(f"{address} has that key already. Make another with `nra-pipeline keygen NAME`.")
    return manifest, new_key


def manifest_of_copy(
    address: str, archive: Archive, key: str | None = None, allow_unauthenticated: bool = False
) -> Manifest:
    """Return the manifest of a build that writes an archive's samples again as they are, in volumes of like size."""
    info = archive.info
    index = archive.index
    layers = [layer.index.info() for layer in index.sample_layers] if isinstance(index, LayeredIndex) else [info]
    volume_size = _volume_size(max(layers, key=lambda layer: layer.archive_bytes))
    source = SourceSettings(address, "archive", archive_key=key, allow_unauthenticated=allow_unauthenticated)
    return Manifest(
        name="pack",
        source=source,
        # The only rejects are those that the archive lists, which carry over.
        max_rejected=info.rejected,
        normalize=NormalizeSettings(check="none"),
        archive=ArchiveSettings(opaque_names=info.opaque_names, rows=info.rows, volume_size=volume_size),
    )


def _volume_size(info: Info) -> int | str:
    """Return the `volume_size` at which a copy's volumes come out about as large as the archive's largest."""
    default = ArchiveSettings().volume_size
    if not info.volumes:
        return default if info.archive_bytes <= parse_size(default) else info.archive_bytes
    # A build holds a volume's blocks against `volume_size`, and its index comes on top.
    sizes = [volume.size for volume in info.volumes]
    return max(max(sizes) * info.block_bytes // sum(sizes), 1)


def _key_of_this_run(output: Path | str) -> str:
    """Make a new key for this output, and return its name.

    The name is kept in the work folder, so that a run that was killed resumes with the same key, and no other run does.
    """
    record = work_folder_of(output).path / "new-key"
    if not (record.exists() and key_path(record.read_text()).exists()):
        name = f"rekeyed-{os.urandom(6).hex()}"
        make_key(key_path(name))
        write_whole(record, name.encode())
    return record.read_text()
