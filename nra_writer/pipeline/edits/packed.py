"""An archive that is edited where `pack` or `write` put it: in a folder, or in a bucket."""

from pathlib import Path

from nra_reader.errors import AlreadyRunningError
from nra_reader.format.keys import Key
from nra_writer.pipeline.interfaces import Built
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.run import store_for, work_folder_of


class PackedArchive:
    """The place of an archive that no catalogue lists."""

    def __init__(self, output: Path | str) -> None:
        self.name = str(output)
        self.work = work_folder_of(output)
        self.store, paths = store_for(output, self.work.path / "volumes-of-this-output")
        # A source or a dependency that holds these passes them over.
        self.own_paths = [*paths, self.work.path]
        self._version = ""

    def begin(self) -> str:
        """Note which version the edit starts from, and return its address."""
        self._version = self.store.version_of_root()
        return self.name

    def allow_append(self, plan: Plan) -> Plan:
        return plan

    def commit(self, built: Built, key: Key | None, old_root_name: str) -> None:
        """Replace the root file, and delete the volumes that only the old one needed.

        The old root file stays among the volumes as `old_root_name`, if the new one lists that.
        """
        names = {volume.name for volume in built.volumes}
        self.store.note(self.store.of_root())
        if not self.store.replace_root(built.root, self._version, old_root_name if old_root_name in names else ""):
            raise changed_meanwhile(self.name)
        self.store.keep_only(names)

    def require_unchanged(self) -> None:
        if self.store.version_of_root() != self._version:
            raise changed_meanwhile(self.name)

    def tidy(self) -> None:
        """Delete the volumes of an edit that was refused, or that a killed one has superseded."""
        self.store.keep_only(self.store.of_root())


def changed_meanwhile(address: str) -> AlreadyRunningError:
    return AlreadyRunningError(f"{address} was changed by another run meanwhile, so this one was not. Run it again.")
