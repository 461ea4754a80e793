"""What builds and releases of a dataset have left under a work folder: reports, downloads and unfinished work."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from nra_reader.errors import AlreadyRunningError
from nra_writer.net import bucket
from nra_writer.pipeline.state.mirror import bucket_of
from nra_writer.pipeline.state.places import locked, work_at
from nra_writer.pipeline.state.work import WorkFolder


class WorkFiles:
    """The files under a work folder that may hold one dataset's samples, and that a purge therefore removes."""

    def __init__(self, root: Path, names: Collection[str], edits: Collection[WorkFolder]) -> None:
        """Look under `root` for the work of `names`: the dataset's name, and those of the manifests that built it.

        `edits` are the folders in which an edit of the dataset would have left its work.
        """
        self._root = root
        self._edits = edits
        self._name_pattern = re.compile(rf"({'|'.join(map(re.escape, names))})(-first\d+)?(\.enc)?")

    def listed(self) -> list[str]:
        """Return the paths of the reports and the builds' folders that `remove` would clear."""
        folders = [str(bucket_of(work.path) or work.path) for _, work in self._builds()]
        return [*map(str, self._reports()), *folders]

    def remove(self) -> list[str]:
        """Delete the dataset's reports, and the samples and remarks in its builds' folders.

        Return the places that could not be cleared, each with the cause.
        """
        remaining = []
        for guard, work in list(self._builds()):
            try:
                with locked(guard):
                    for folder in _folders_with_samples(work):
                        work.clear(folder)
                    work.remove([work.remarks])
            except AlreadyRunningError:
                remaining.append(f"{work.path}: a build is using it.")
            except PermissionError:
                remaining.append(f"{work.path}: it belongs to another user.")
        for report in self._reports():
            with suppress(PermissionError):
                report.unlink(missing_ok=True)
        return remaining + [f"{report}: it may not be removed." for report in self._reports()]

    def _reports(self) -> list[Path]:
        """Return the dataset's quality reports at the top of the work folder."""
        reports = self._root.glob("*.report.html")
        return sorted(path for path in reports if self._name_pattern.fullmatch(path.name.removesuffix(".report.html")))

    def _builds(self) -> Iterator[tuple[Path, WorkFolder]]:
        """Yield, for each of the dataset's builds that has left anything, the folder to lock and the build's folder.

        The builds of a release or a rebuild lie inside that run's folder, and share its lock.
        """
        yield from ((work.path, work) for work in self._edits if _holds_anything(work))
        for top in _folders_in(self._root):
            folders = [top]
            if top.name.startswith("release-"):
                folders += _folders_in(top)
            if top.name.startswith("rebuild-"):
                folders += [folder for tag in _folders_in(top / "rebuilt") for folder in _folders_in(tag)]
            for folder in folders:
                if not self._name_pattern.fullmatch(folder.name):
                    continue
                work = work_at(folder)
                if _holds_anything(work):
                    yield top, work


def _folders_in(folder: Path) -> list[Path]:
    """Return a work folder's subfolders, sorted: the local ones, and those in the bucket that mirrors it, if any."""
    names = {path.name for path in folder.glob("*") if path.is_dir()}
    address = bucket_of(folder)
    if address:
        names.update(bucket.list_folder(address)[1])
    return [folder / name for name in sorted(names)]


def _folders_with_samples(work: WorkFolder) -> list[Path]:
    """Return the subfolders of a build's work folder in which samples may lie."""
    return [work.downloads, work.parts, work.first_pass, work.volumes, work.edits, work.path / "compared"]


def _holds_anything(work: WorkFolder) -> bool:
    """Return whether a build's folder has remarks or a subfolder for samples.

    An unreadable folder may, so it counts.
    """
    try:
        return work.remarks.exists() or not set(_folders_in(work.path)).isdisjoint(_folders_with_samples(work))
    except PermissionError:
        return True
