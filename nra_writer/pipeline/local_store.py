"""The folder of volumes beside the file that `pack` writes."""

from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path

from nra_reader.errors import ArchiveError, DamagedArchiveError, StorageError, UsageError
from nra_reader.files import link_or_copy, move_into_place, sync_folder
from nra_reader.format.head import HEAD_BYTES, Head, parse_head
from nra_reader.reading.opening import read_head, volume_names
from nra_reader.storage import open_storage, volume_folder
from nra_reader.storage.addresses import parse_s3_address
from nra_reader.threads import usable_threads


def volumes_of(root: Path | str) -> set[str]:
    """Return the names of the volumes that a root file lists. Reading them needs no key."""
    with closing(open_storage(root)) as storage:
        head, _ = read_head(storage)
        return set(volume_names(storage, head)) if isinstance(head, Head) and head.volumes else set()


def require_replaceable(output: Path | str) -> None:
    """Refuse an output that holds anything but an archive, whole or damaged. An empty file has nothing to lose."""
    if _size_of(output) == 0:
        return
    with closing(open_storage(output)) as storage:
        start, size = storage.head(HEAD_BYTES)
    try:
        parse_head(start, size, str(output))
    except DamagedArchiveError:
        return
    except ArchiveError as error:
        raise UsageError(f"{error}\nIt was not overwritten. Choose another name, or delete it first.") from None


def _size_of(output: Path | str) -> int:
    """Return the size of a file or of an object in a bucket, or zero if there is none."""
    if isinstance(output, Path):
        return output.stat().st_size if output.exists() else 0
    from nra_writer.net import bucket

    stored = bucket.head(parse_s3_address(output))
    return stored.size if stored else 0


class OutputStore:
    """The base of the stores for an output of `pack`, which keeps track of the volumes that it may delete.

    A store deletes only the volumes that it has noted in the file `volume_list`, since a root file that was renamed may
    still need the others.
    """

    commit_interval: float = 0

    def __init__(self, root: Path | str, volume_list: Path) -> None:
        self._output = root
        self._volume_list = volume_list

    def address(self) -> str:
        return str(self._output)

    def of_root(self) -> set[str]:
        """Return the names of the volumes that the output lists now, or none if there is no readable archive."""
        with suppress(ArchiveError, StorageError):
            return volumes_of(self._output)
        return set()

    def note(self, names: Iterable[str]) -> None:
        """Record that these volumes belong to this output, so that `keep_only` may delete them."""
        with self._volume_list.open("a") as file:
            file.writelines(f"{name}\n" for name in names)

    def _noted(self) -> set[str]:
        """Return the names of all the volumes that `note` has recorded, in this run or in an unfinished earlier one."""
        return set(self._volume_list.read_text(errors="replace").split()) if self._volume_list.exists() else set()


class LocalVolumeStore(OutputStore):
    """The volumes of an archive on this machine. They lie in a folder beside its root file."""

    def __init__(self, root: Path, volume_list: Path) -> None:
        super().__init__(root, volume_list)
        self.folder = root.with_name(volume_folder(root.name))
        self._root = root

    def check_access(self) -> None:
        """Do nothing. The work folder lies beside the output, so creating it shows that the output can be written."""

    def held(self) -> dict[str, int]:
        """Return the size of each undamaged volume, by name. Each is hashed, since packing again mends an archive."""
        return {path.name: path.stat().st_size for path in self.folder.glob("*.nra") if self._is_sound(path)}

    def upload(self, name: str, path: Path) -> None:
        """Do nothing, since the volume is on this disk already and `commit` moves it."""

    def commit(self, volumes: Mapping[str, Path]) -> None:
        """Move the volumes into the archive's folder, and note the new ones as ours to delete."""
        self.folder.mkdir(exist_ok=True)
        self.note(name for name in volumes if not (self.folder / name).exists())
        for name, path in volumes.items():
            move_into_place(path, self.folder / name)
        sync_folder(self.folder.parent)

    def put_root(self, path: Path) -> None:
        """Move the finished root file to the output, which replaces any earlier archive."""
        move_into_place(path, self._root)

    def version_of_root(self) -> str:
        """Return a text that changes whenever the root file is replaced. It is empty while there is none."""
        with suppress(FileNotFoundError), self._root.open("rb") as file:
            return file.read(HEAD_BYTES).hex()
        return ""

    def replace_root(self, path: Path, version: str, old_name: str) -> bool:
        """Put a root file in the place of the one of this `version`, or return False if another is there by now.

        With an `old_name`, the old root file stays among the volumes under that name.
        """
        if self.version_of_root() != version:
            return False
        if old_name:
            kept = path.with_name(old_name)
            link_or_copy(self._root, kept)
            self.commit({old_name: kept})
            kept.unlink(missing_ok=True)
        self.put_root(path)
        return True

    def keep_only(self, names: set[str]) -> None:
        """Delete the noted volumes that are not in `names`, and their folder if that leaves it empty."""
        if self._volume_list.exists():
            unwanted = self._noted() - names
            for path in self.folder.glob("*.nra"):
                if path.name in unwanted:
                    path.unlink()
            with suppress(OSError):
                self.folder.rmdir()

    def _is_sound(self, path: Path) -> bool:
        """Return whether a volume's content has the digest that its file name states."""
        from nra_reader.verification.block_checks import has_digest

        with suppress(ValueError):
            return has_digest(path, bytes.fromhex(path.stem), usable_threads())
        return False
