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
    def __init__(self, root: Path, names: Collection[str]) -> None:
        """`names` are those of the dataset and of the manifests that have built it."""
        self._root = root
        self._name = re.compile(rf"({'|'.join(map(re.escape, names))})(-first\d+)?(\.enc)?")

    def listed(self) -> list[str]:
        folders = [str(bucket_of(work.path) or work.path) for _, work in self._builds()]
        return [*map(str, self._reports()), *folders]

    def remove(self) -> list[str]:
        """Return the places that could not be cleared, each with the cause."""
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
        reports = self._root.glob("*.report.html")
        return sorted(path for path in reports if self._name.fullmatch(path.name.removesuffix(".report.html")))

    def _builds(self) -> Iterator[tuple[Path, WorkFolder]]:
        """Each build's folder that holds anything, with the folder whose lock guards it."""
        for top in _folders_in(self._root):
            folders = [top]
            if top.name.startswith("release-"):
                folders += _folders_in(top)
            if top.name.startswith("rebuild-"):
                folders += [folder for tag in _folders_in(top / "rebuilt") for folder in _folders_in(tag)]
            for folder in folders:
                if self._name.fullmatch(folder.name) and _holds_anything(work := work_at(folder)):
                    yield top, work


def _folders_in(folder: Path) -> list[Path]:
    names = {path.name for path in folder.glob("*") if path.is_dir()}
    if address := bucket_of(folder):
        names.update(bucket.list_folder(address)[1])
    return [folder / name for name in sorted(names)]


def _folders_with_samples(work: WorkFolder) -> list[Path]:
    return [work.downloads, work.parts, work.first_pass, work.volumes, work.path / "compared"]


def _holds_anything(work: WorkFolder) -> bool:
    try:
        return work.remarks.exists() or not set(_folders_in(work.path)).isdisjoint(_folders_with_samples(work))
    except PermissionError:
        return True
