"""One archive from a source, on this machine, with no Prefect."""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from nra_writer import telemetry
from nra_writer.archive.keys import KeyLike, writing_key
from nra_writer.build.engine import run_build
from nra_writer.build.interfaces import Built, Summary
from nra_writer.build.plan import Plan, plan_build
from nra_writer.build.pool import RetryingScheduler
from nra_writer.build.work import WorkFolder, bytes_in, locked
from nra_writer.errors import NraError, UsageError, explain_os_error
from nra_writer.files import move_into_place, sync_folder
from nra_writer.manifest import Manifest
from nra_writer.manifest.normalize import Check, NormalizeSettings
from nra_writer.manifest.schema import ArchiveSettings, RunSettings
from nra_writer.manifest.source import SourceSettings
from nra_writer.progress import OnProgress, ignore_progress
from nra_writer.storage import volume_folder

PathLike = str | os.PathLike[str]
# Below this, starting processes takes longer than the work, and so does reading about kept work.
_SMALL_BYTES = 8_000_000
_VOLUME_NAME = re.compile(r"[0-9a-f]{32}\.nra")


def pack(
    sources: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    encrypt: bool = True,
    key: KeyLike | None = None,
    opaque_names: bool = False,
    check: Check = "decode",
    max_rejected: int | str | None = None,
    workers: int | None = None,
    volume_size: int | str = "8GB",
    verify: bool = False,
    on_progress: OnProgress = ignore_progress,
) -> Summary:
    """Write one archive from folders, files, patterns or addresses. A call that was killed carries on when repeated."""
    paths = [os.fspath(sources)] if isinstance(sources, str | os.PathLike) else [os.fspath(one) for one in sources]
    if check not in ("none", "header", "decode") or (workers is not None and workers < 1):
        raise UsageError("`check` is none, header or decode, and `workers` is at least 1.")
    manifest = Manifest(
        name="pack",
        source=SourceSettings(path=paths),
        max_rejected=max_rejected,
        normalize=NormalizeSettings(check=check),
        archive=ArchiveSettings(encrypt=encrypt, opaque_names=opaque_names, volume_size=volume_size),
        run=RunSettings(workers=workers),
    )
    return pack_manifest(manifest, output, key=key, verify=verify, on_progress=on_progress)


def pack_manifest(
    manifest: Manifest,
    output: PathLike,
    *,
    key: KeyLike | None = None,
    verify: bool = False,
    limit: int | None = None,
    on_progress: OnProgress = ignore_progress,
    announce: Callable[[str], object] = print,
) -> Summary:
    """`announce` hears of a key that had to be made."""
    telemetry.turn_off()
    target = Path(output).expanduser().absolute()
    if target.is_dir() or "://" in os.fspath(output):
        raise UsageError(f"{output} is a folder or an address. Name the local file to write, such as data.nra.")
    if key is not None and not manifest.archive.encrypt:
        raise UsageError("A key was named for an archive that is not to be encrypted. Leave one of the two out.")
    if manifest.name == "pack":
        manifest = replace(manifest, name=target.name)
    secret = None
    if manifest.archive.encrypt:
        secret = writing_key(key or manifest.archive.key, may_create=True, announce=announce)
    work, store = work_folder_of(target), _Beside(target.with_name(volume_folder(target.name)))
    try:
        with locked(work.path):
            try:
                plan = plan_build(manifest, work.path, secret, limit=limit, exclude=[target, store.folder])
                with RetryingScheduler(manifest.run.workers, secret, in_process=_is_small(plan)) as scheduler:
                    built = run_build(plan, scheduler, store, verify=verify, on_progress=on_progress)
                move_into_place(built.root, target)
            except BaseException as error:
                _tidy_after_failure(work, error)
                raise
            store.keep_only(built)
            summary = built.summary
            _remove_work(work, keep_remarks=bool(summary.rejected or summary.dropped or summary.notices))
    except OSError as error:
        raise explain_os_error(error) from None
    return summary


def work_folder_of(output: Path) -> WorkFolder:
    """Beside the output, so that the finished file only has to be renamed."""
    return WorkFolder(output.with_name(f".{output.name[:200]}.work"))


class _Beside(Struct):
    """The folder of volumes beside the output."""

    folder: Path
    commit_interval: float = 0

    def held(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in self.folder.glob("*.nra")}

    def upload(self, name: str, path: Path) -> None:
        """It is on this disk already."""

    def commit(self, volumes: Mapping[str, Path]) -> None:
        self.folder.mkdir(exist_ok=True)
        for name, path in volumes.items():
            move_into_place(path, self.folder / name)
        sync_folder(self.folder.parent)

    def keep_only(self, built: Built) -> None:
        """Delete the volumes of the archive that this one replaced."""
        for name in self.held().keys() - {volume.name for volume in built.volumes}:
            if _VOLUME_NAME.fullmatch(name):
                (self.folder / name).unlink()
        if self.folder.is_dir() and not any(self.folder.iterdir()):
            self.folder.rmdir()


def _is_small(plan: Plan) -> bool:
    shards = plan.listing.shards
    size = sum(shard.size for shard in shards)
    return plan.manifest.run.workers is None and size < _SMALL_BYTES and not any(shard.downloads for shard in shards)


def _tidy_after_failure(work: WorkFolder, error: BaseException) -> None:
    work.remove_partial_files()
    size = sum(bytes_in(folder) for folder in (work.parts, work.volumes, work.downloads, work.first_pass))
    if size < _SMALL_BYTES and not work.volume_file(0, "names").exists():
        _remove_work(work, keep_remarks=str(work.remarks) in str(error))
    elif isinstance(error, NraError):
        error.args = (
            f"{error}\nThe same command carries on from the work in {work.path}. Delete that to start afresh.",
        )


def _remove_work(work: WorkFolder, keep_remarks: bool) -> None:
    for path in work.path.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif not (keep_remarks and path == work.remarks):
            path.unlink()
    if not any(work.path.iterdir()):
        work.path.rmdir()
